"""Checkpoints after each epoch."""

import contextlib
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rl_lightning.callbacks import snapshot_folder
from rl_lightning.callbacks.best_score import BestScore
from rl_lightning.callbacks.snapshot_folder import BEST, LAST, MARKS_KEY, Origin
from rl_lightning.core import checks, recipes
from rl_lightning.core.checks import Count
from rl_lightning.core.files import holding, make_writable_folder, remove_partials, replacing
from rl_lightning.core.log import logger
from rl_lightning.data.replay.files import PARTS_FOLDER
from rl_lightning.training.lightning import saved_replay
from rl_lightning.training.lightning.checkpoints import CheckedIO, is_local, run_directory, with_guarantees
from rl_lightning.training.lightning.reporter import Reporter
from rl_lightning.training.lightning_package import Trainer, pl
from rl_lightning.training.module import RLModule

_KINDS = ["last", "all", "gap", "best"]
_MOST_KEPT_REPLAY_BYTES = 10**9
# By which a module that is fitted again knows its own snapshots.
_MARKS_OF_MODULES: weakref.WeakKeyDictionary[RLModule, list[str]] = weakref.WeakKeyDictionary()


@recipes.refusing_unknown
class Snapshot(pl.Callback):
    """Saves the run after each epoch, and when a signal stops it.

    A file is replaced whole or not at all. Another run's files are moved aside, and a live run's folder is
    refused.

    Args:
        dirpath: the folder. None is `snapshots` in the logger's folder for this run.
        mode: what to keep beside `last.ckpt`: nothing ("last"), `step-N.ckpt` of every epoch ("all") or of
            every `gap` epochs ("gap"), or `best.ckpt` ("best"). Join several with "+". "none" saves nothing.
        gap: the epochs between two snapshots of mode "gap".
        monitor: the metric whose highest value makes a snapshot the best; or whose lowest, if its name
            has "loss".
        replay: whether `last.ckpt` has each rank's replay. None saves any that there is, and removes it
            when the run finishes if it takes over a gigabyte.
    """

    saves = True
    folder: Path
    held_folder: Path | None = None
    """One that this process keeps other runs out of already."""

    def __init__(
        self,
        *,
        dirpath: str | Path | None = None,
        mode: str = "last",
        gap: Count = 10,
        monitor: str = "eval/return",
        replay: bool | None = None,
    ) -> None:
        if not is_local(dirpath):
            raise ValueError(
                f"Snapshot writes to local folders. For {dirpath}, use Lightning's ModelCheckpoint."
            )
        self.dirpath = dirpath
        self.mode = mode
        self.gap = checks.count("gap", gap)
        self.monitor = monitor
        parts = [] if mode == "none" else str(mode).split("+")
        self._kinds = {
            checks.choice("mode", part, _KINDS if len(parts) > 1 else [*_KINDS, "none"]) for part in parts
        }
        self.replay = None if replay is None else checks.flag("replay", replay)
        if replay and not self._kinds:
            raise ValueError(
                "Snapshot(mode='none') saves nothing, so it cannot save replay. Drop one of them."
            )
        self.last_path: Path | None = None
        self._mark: str | None = None
        self._fit = contextlib.ExitStack()

    def setup(self, trainer: Trainer, module: RLModule, stage: str) -> None:
        if stage != "fit" or not self._kinds:
            return
        has_replay = module.data_needs().replay is not None and not module.source.plan.is_offline
        if self.replay and not has_replay:
            raise ValueError(
                f"{type(module).__name__} has no replay to save. Leave out Snapshot's replay=True."
            )
        self._saves_replay = has_replay and self.replay is not False
        self._best = BestScore(trainer, self.monitor) if "best" in self._kinds else None
        self._replay: saved_replay.Written | None = None
        self._origin = Origin(_MARKS_OF_MODULES.get(module))
        self._is_stopped = False
        self._take_folder(trainer)
        self._add_hooks(trainer)

    def on_load_checkpoint(self, trainer: Trainer, module: RLModule, checkpoint: dict[str, Any]) -> None:
        self._origin = Origin(checkpoint.get(MARKS_KEY), Path(str(trainer.ckpt_path)))

    def on_train_start(self, trainer: Trainer, module: RLModule) -> None:
        self._in_the_way: list[Path] = []
        if self._kinds and trainer.is_global_zero:
            self._in_the_way = snapshot_folder.in_the_way(self.folder, self._origin, module)
            if self._best and (best := self.folder / BEST).exists() and best not in self._in_the_way:
                self._best.go_on_from(best)

    def on_save_checkpoint(self, trainer: Trainer, module: RLModule, checkpoint: dict[str, Any]) -> None:
        if self._mark is None:
            return
        checkpoint.setdefault(MARKS_KEY, []).append(self._mark)
        if self._best:
            self._best.record_in(checkpoint)
        if self._replay and self._replay.record["env_steps"] == module.env_steps:
            checkpoint[saved_replay.RECORD_KEY] = self._replay.record

    def on_stop_signal(self, trainer: Trainer, module: RLModule) -> None:
        if self._kinds:
            self._is_stopped = True
            self._save_last(trainer, module)

    def on_train_end(self, trainer: Trainer, module: RLModule) -> None:
        if not self._kinds or self._is_stopped or _is_out_of_time(trainer):
            return
        if self.replay is None and self._replay and self._replay.nbytes > _MOST_KEPT_REPLAY_BYTES:
            if trainer.local_rank == 0:
                saved_replay.remove(self.folder)
            if trainer.is_global_zero:
                logger.info(
                    f"Removed the finished run's {self._replay.nbytes / 1e9:.1f} GB of saved replay. "
                    "Snapshot(replay=True) keeps it."
                )
            self._replay = None
        if self._best:
            self._best.finish(trainer)

    def teardown(self, *_: Any, **__: Any) -> None:
        self._mark = None
        self._fit.close()

    on_exception = teardown

    def _take_folder(self, trainer: Trainer) -> None:
        folder, refusal = Path(), None
        if trainer.is_global_zero:
            folder = Path(self.dirpath or run_directory(trainer) / "snapshots").expanduser().absolute()
            make_writable_folder(folder)
            refusal = self._hold(folder, trainer)
        self.folder, refusal, self._mark = trainer.strategy.broadcast((folder, refusal, uuid.uuid4().hex))
        if refusal:
            raise ValueError(refusal)
        self.last_path = self.folder / LAST
        if trainer.is_global_zero or self._saves_replay:
            make_writable_folder(self.folder)
            remove_partials(self.folder)
            remove_partials(self.folder / PARTS_FOLDER)

    def _hold(self, folder: Path, trainer: Trainer) -> str | None:
        """Returns why it cannot be had, which every rank must hear."""
        if any(each.folder.samefile(folder) for each in _at_work(trainer)):
            return (
                f"Two Snapshot callbacks would write to {folder}. Give each a dirpath, or join modes with +."
            )
        if self.held_folder is None or not self.held_folder.samefile(folder):
            try:
                refusal = f"Another run is saving its snapshots to {folder}. Give each run its own dirpath."
                self._fit.enter_context(holding(folder, refusal))
            except ValueError:
                return refusal
        return None

    def _add_hooks(self, trainer: Trainer) -> None:
        """An epoch is saved before an evaluation can fail, and judged once all its metrics are logged."""
        early, late = _EarlyHook(self._save_epoch), _LateHook(self._judge_epoch)
        callbacks = trainer.callbacks
        place = next(index + 1 for index, each in enumerate(callbacks) if isinstance(each, Reporter))
        while isinstance(callbacks[place], _EarlyHook):
            place += 1
        # New lists, since Lightning is going through the old one.
        trainer.callbacks = [*callbacks[:place], early, *callbacks[place:], late]
        self._fit.callback(_remove_callbacks, trainer, early, late)

    def _save_epoch(self, trainer: Trainer, module: RLModule) -> None:
        self._save_last(trainer, module)
        if "all" in self._kinds or ("gap" in self._kinds and (trainer.current_epoch + 1) % self.gap == 0):
            self._copy_last(trainer, snapshot_folder.step_name(module.env_steps))

    def _judge_epoch(self, trainer: Trainer, module: RLModule) -> None:
        is_best = self._best is not None and self._best.improves(trainer, module)
        # Hooks other than ours may have changed the module or their own state.
        if is_best or module.sum_over_ranks(_has_other_epoch_hooks(trainer, module))[0]:
            self._save_epoch(trainer, module)
        if is_best:
            self._copy_last(trainer, BEST)

    def _save_last(self, trainer: Trainer, module: RLModule) -> None:
        if self._in_the_way:  # Only now, so that a run that fails at once leaves the folder as it was.
            snapshot_folder.set_aside(self.folder, self._in_the_way)
            self._in_the_way = []
        writes_replay = self._saves_replay and not (
            self._replay and self._replay.record["env_steps"] == module.env_steps
        )
        if writes_replay:
            self._replay = saved_replay.write(trainer, module, self.folder, is_optional=not self.replay)
        with _writing_at_once(trainer.strategy):
            trainer.save_checkpoint(self.folder / LAST, weights_only=False)
        _MARKS_OF_MODULES[module] = [str(each._mark) for each in _at_work(trainer)]
        if writes_replay and trainer.local_rank == 0:
            saved_replay.remove(self.folder, but=self._replay)
        if writes_replay and self._replay is None:
            self._saves_replay = False
            if trainer.is_global_zero:
                logger.warning(
                    f"There is no room for replay in {self.folder}, so snapshots go on without it."
                )

    def _copy_last(self, trainer: Trainer, name: str) -> None:
        if trainer.is_global_zero:
            with replacing(self.folder / name) as partial:
                shutil.copyfile(self.folder / LAST, partial)


class _EarlyHook(pl.Callback):
    def __init__(self, act: Callable[[Trainer, RLModule], None]) -> None:
        self._act = act

    def on_train_epoch_end(self, trainer: Trainer, module: RLModule) -> None:
        if not trainer.fast_dev_run:
            self._act(trainer, module)


class _LateHook(_EarlyHook, pl.callbacks.Checkpoint):
    """Lightning calls a `Checkpoint` after the module's own hook, but refuses one from the user unless
    `enable_checkpointing` is on."""


def _remove_callbacks(trainer: Trainer, *unwanted: pl.Callback) -> None:
    trainer.callbacks = [each for each in trainer.callbacks if each not in unwanted]


def _at_work(trainer: Trainer) -> list[Snapshot]:
    return [each for each in trainer.callbacks if isinstance(each, Snapshot) and each._mark is not None]


def _has_other_epoch_hooks(trainer: Trainer, module: RLModule) -> bool:
    idle = (pl.Callback.on_train_epoch_end, pl.LightningModule.on_train_epoch_end)
    methods = [module.on_train_epoch_end, *(each.on_train_epoch_end for each in trainer.callbacks)]
    hooks = (getattr(method, "__func__", method) for method in methods)
    return any(
        hook not in idle and not str(getattr(hook, "__module__", "")).startswith("rl_lightning.")
        for hook in hooks
    )


def _is_out_of_time(trainer: Trainer) -> bool:
    """A run that `max_time` has ended is likely to be resumed."""
    timers = [each for each in trainer.callbacks if isinstance(each, pl.callbacks.Timer)]
    left = [seconds for each in timers if (seconds := each.time_remaining()) is not None]
    return trainer.strategy.broadcast(min(left, default=1) <= 0)


@contextlib.contextmanager
def _writing_at_once(strategy: pl.strategies.Strategy) -> Iterator[None]:
    """`last.ckpt` must be whole before it is copied, and before the former replay goes."""
    given = strategy.checkpoint_io
    if isinstance(given, pl.plugins.AsyncCheckpointIO):
        strategy.checkpoint_io = with_guarantees(given.checkpoint_io) or CheckedIO()
    try:
        yield
    finally:
        strategy.checkpoint_io = given
