"""What the DataModules share."""

from typing import Any, TypeVar, cast

from rl_lightning.callbacks import Evaluation, Video
from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import Learner
from rl_lightning.core.settings import SET_UP, HasSettings
from rl_lightning.envs.maker import EnvLike, EnvMaker, wrappers_in
from rl_lightning.envs.wrappers import WrappersLike
from rl_lightning.samplers.watchdog import Watchdog
from rl_lightning.training.lightning.lifecycle import checkpoint_to_restore
from rl_lightning.training.lightning_package import Trainer, pl
from rl_lightning.training.records import find_record

Kind = TypeVar("Kind")


class RLDataModule(HasSettings, pl.LightningDataModule):
    def __init__(
        self,
        env: EnvLike | None,
        env_kwargs: dict[str, Any] | None,
        wrappers: WrappersLike | None,
        total_steps: Count | None,
        steps_per_epoch: Count | None,
        seed: int | None,
    ) -> None:
        super().__init__()
        self.env = self.changeable("env", env, checks.as_given, until=SET_UP)
        self.env_kwargs = self.changeable("env_kwargs", env_kwargs, checks.as_given, until=SET_UP)
        self.wrappers = self.changeable("wrappers", wrappers, checks.as_given, until=SET_UP)
        self.total_steps = self.changeable("total_steps", total_steps, checks.optional_count, until=SET_UP)
        self.steps_per_epoch = self.changeable(
            "steps_per_epoch", steps_per_epoch, checks.optional_count, until=SET_UP
        )
        self.seed = self.changeable("seed", seed, checks.optional_count, 0, until=SET_UP)
        self._own_evaluation: Evaluation | None = None
        self._watchdog: Watchdog | None = None

    def check_settings(self) -> None:
        # Refuses a wrong type before `fit`.
        EnvMaker("" if self.env is None else self.env, self.env_kwargs, self.wrappers)

    def state_dict(self) -> dict[str, Any]:
        return self.setting_history.record()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.resume_settings(state_dict)

    def parties(self) -> tuple[Trainer, Learner]:
        name = type(self).__name__
        if self.trainer is None:
            raise RuntimeError(f"A {name} works only inside trainer.fit, validate or test.")
        learner = self.trainer.lightning_module
        if not isinstance(learner, Learner):
            raise TypeError(f"{name} needs a module of rl_lightning, not a {type(learner).__name__}.")
        return cast(Trainer, self.trainer), learner

    def coming_record(self) -> dict[str, Any] | None:
        """That of the checkpoint which the Trainer is about to restore."""
        coming = checkpoint_to_restore(self.parties()[0])
        return None if coming is None else find_record(*coming)

    def trained_wrappers(self) -> list[Any]:
        """The stored wrappers of the weights that are to act, unless the user has given others."""
        if self.wrappers is not None:
            return []
        record = self.coming_record()
        return wrappers_in(self.parties()[1].task if record is None else record["task"])

    def callbacks(self, kind: type[Kind]) -> list[Kind]:
        return [each for each in self.parties()[0].callbacks if isinstance(each, kind)]

    def evaluate_by_default(self, stage: str) -> None:
        if stage != "fit" and not self.callbacks(Evaluation):
            self._own_evaluation = Evaluation()
            self.parties()[0].callbacks.append(self._own_evaluation)

    def watch_envs(self, timeout: float | None) -> None:
        """From now until `teardown`, an env that hangs in this process ends the run."""
        self._stop_watching()
        self._watchdog = Watchdog(timeout)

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
            self.parties()[0].callbacks.remove(self._own_evaluation)
            self._own_evaluation = None

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")  # Lightning does not call it after an error or an interrupt.
