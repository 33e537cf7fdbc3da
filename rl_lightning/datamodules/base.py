"""What the DataModules share."""

import functools
from typing import Any, TypeVar, cast

from rl_lightning.callbacks import Evaluation, Video
from rl_lightning.core import checks
from rl_lightning.core.contracts import Learner
from rl_lightning.core.declarations import setting
from rl_lightning.core.settings import HasSettings
from rl_lightning.envs.maker import EnvLike, EnvMaker, wrappers_in
from rl_lightning.envs.tensors.adoption import SimulatorSlot
from rl_lightning.envs.wrappers import WrappersLike, describe_wrappers
from rl_lightning.samplers.watchdog import Watchdog
from rl_lightning.training.lightning.lifecycle import checkpoint_to_restore
from rl_lightning.training.lightning_package import Trainer, pl
from rl_lightning.training.records import find_record

Kind = TypeVar("Kind")

fixed_setting = functools.partial(setting, until="set_up")
"""One that cannot change during a run, which is most of a DataModule's."""


class RLDataModule(HasSettings, pl.LightningDataModule):
    env: EnvLike | None = fixed_setting(
        None, "a Gymnasium id, a class, a factory or its import path, of a single or a vector env."
    )
    env_kwargs: dict[str, Any] | None = fixed_setting(None, "arguments for making it.")
    wrappers: WrappersLike | None = fixed_setting(
        None,
        "go around each env, the first innermost: classes or functions of the env, partials, import paths, "
        "or dicts of `class_path` and `init_args`. None is those of the data or the trained module.",
    )
    total_steps: int | None = fixed_setting(
        None, "the budget in env steps, over all ranks. The Trainer's limits may end the run sooner."
    )
    steps_per_epoch: int | None = fixed_setting(
        None, "env steps between evaluations and snapshots. None is 10,000, or 1% of a longer run."
    )
    seed: int | None = fixed_setting(
        None,
        "of the envs, the weights and the learner. None follows `seed_everything`.",
        low=0,
        accepts=int | None,
    )
    worker_timeout: float | None = fixed_setting(
        60.0,
        "the seconds without progress after which an env or a worker counts as hung. None waits forever.",
        check=checks.optional_positive,
    )

    def after_settings(self) -> None:
        self._own_evaluation: Evaluation | None = None
        self._watchdog: Watchdog | None = None
        self._slots: dict[str, SimulatorSlot] = {}

    def check_settings(self) -> None:
        # Refuses a wrong type before `fit`.
        EnvMaker("" if self.env is None else self.env, self.env_kwargs, self.wrappers)

    def state_dict(self) -> dict[str, Any]:
        return self.setting_history.record()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.resume_settings(state_dict)

    def attached(self) -> tuple[Trainer, Learner]:
        name = type(self).__name__
        if self.trainer is None:
            raise RuntimeError(f"A {name} works only inside trainer.fit, validate or test.")
        learner = self.trainer.lightning_module
        if not isinstance(learner, Learner):
            raise TypeError(f"{name} needs a module of rl_lightning, not a {type(learner).__name__}.")
        return cast(Trainer, self.trainer), learner

    def coming_record(self) -> dict[str, Any] | None:
        """That of the checkpoint which the Trainer is about to restore."""
        coming = checkpoint_to_restore(self.attached()[0])
        return None if coming is None else find_record(*coming)

    def trained_wrappers(self) -> list[Any]:
        """The stored wrappers of the weights that are to act, unless the user has given others."""
        if self.wrappers is not None:
            return []
        record = self.coming_record()
        return wrappers_in(self.attached()[1].task if record is None else record["task"])

    def with_simulator(self, maker: EnvMaker, num_envs: int | None = None) -> EnvMaker:
        """Give it the simulator that an earlier one of the same env has made, if any."""
        key = repr((maker.env, maker.kwargs, describe_wrappers(maker.wrappers), num_envs))
        maker.slot = self._slots.get(key, maker.slot)
        self._slots = {key: maker.slot}
        return maker

    def callbacks(self, kind: type[Kind]) -> list[Kind]:
        return [each for each in self.attached()[0].callbacks if isinstance(each, kind)]

    def evaluate_by_default(self, stage: str) -> None:
        if stage != "fit" and not self.callbacks(Evaluation):
            self._own_evaluation = Evaluation()
            self.attached()[0].callbacks.append(self._own_evaluation)

    def watch_envs(self) -> None:
        """From now until `teardown`, an env that hangs in this process ends the run."""
        self._stop_watching()
        self._watchdog = Watchdog(self.worker_timeout)

    def raise_if_an_env_hung(self) -> None:
        if self._watchdog is not None:
            self._watchdog.raise_if_hung()

    def _stop_watching(self) -> None:
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is not None:
            watchdog.close()

    def teardown(self, stage: str) -> None:
        """A subclass closes its envs first."""
        try:
            for each in self.callbacks(pl.Callback) if self.trainer and self._watchdog else ():
                if isinstance(each, Evaluation | Video):
                    each.teardown()  # Lightning would close their envs when nothing watches any more.
        finally:
            self._stop_watching()
        if self._own_evaluation is not None:
            self.attached()[0].callbacks.remove(self._own_evaluation)
            self._own_evaluation = None

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")  # Lightning does not call it after an error or an interrupt.
