"""Checkpoints after each epoch."""

import itertools
import os
import shutil
from pathlib import Path
from typing import Any

from rl_lightning.callbacks.evaluation import Evaluation
from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.files import make_writable_folder, remove_partials, replacing
from rl_lightning.core.notices import logger
from rl_lightning.fitting import saved_replay
from rl_lightning.fitting.checkpoints import is_local, read_checkpoint
from rl_lightning.fitting.flags import callbacks_of
from rl_lightning.fitting.lightning import pl

_KINDS = ["last", "all", "gap", "best"]
_SCORES_KEY = "best_scores"


class Snapshot(pl.Callback):
    """Saves the run after each epoch's evaluation, and when a signal stops it.

    A file is replaced whole or not at all.

    Args:
        dirpath: the folder. None is `snapshots` in the Trainer's log folder.
        mode: what to keep beside `last.ckpt`: nothing ("last"), `step-N.ckpt` of every epoch ("all") or of
            every `gap` epochs ("gap"), or `best.ckpt` ("best"). Join several with "+". "none" saves nothing.
        gap: the epochs between two snapshots of mode "gap".
        monitor: the metric whose highest value makes a snapshot the best; or whose lowest, for a loss.
        replay: also save each rank's replay, for `last.ckpt` only.
    """

    saves = True

    def __init__(
        self,
        *,
        dirpath: str | Path | None = None,
        mode: str = "last",
        gap: Count = 10,
        monitor: str = "eval/return",
        replay: bool = False,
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
        self._best: float | None = None
        self._is_new_run = False
        self.replay = checks.flag("replay", replay)
        if replay and not self._kinds:
            raise ValueError(
                "Snapshot(mode='none') saves nothing, so it cannot save replay. Drop one of them."
            )
        self._replay_record: dict[str, Any] | None = None
        self.last_path: Path | None = None

    def setup(self, trainer: pl.Trainer, module: Any, stage: str) -> None:
        if stage != "fit" or not self._kinds:
            return
        self.folder = Path(self.dirpath or Path(trainer.log_dir or trainer.default_root_dir, "snapshots"))
        self.folder = trainer.strategy.broadcast(self.folder.expanduser().absolute())
        self.last_path = self.folder / "last.ckpt"
        if self.replay and module.data_needs().replay is None:
            raise ValueError(
                f"{type(module).__name__} has no replay to save. Leave out Snapshot's replay=True."
            )
        prefixes = tuple(each.prefix for each in callbacks_of(trainer) if isinstance(each, Evaluation))
        is_logged = self.monitor.rpartition("/")[0] + "/" in prefixes or "/info/" in self.monitor
        if "best" in self._kinds and self.monitor.startswith("eval/") and not is_logged:
            raise ValueError(f"Snapshot's best mode needs {self.monitor}. Add an Evaluation, or set monitor.")
        if trainer.is_global_zero or self.replay:
            make_writable_folder(self.folder)
            remove_partials(self.folder)

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        self._is_new_run = module.env_steps == 0
        self._best = self._replay_record = None
        if "best" in self._kinds and not self._is_new_run:
            # From the file itself, since the run may have resumed from a snapshot older than the best.
            self._best = trainer.strategy.broadcast(self._stored_best() if trainer.is_global_zero else None)

    def on_save_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._best is not None:
            checkpoint.setdefault(_SCORES_KEY, {})[self.monitor] = self._best
        if self._replay_record and self._replay_record["env_steps"] == module.env_steps:
            checkpoint[saved_replay.RECORD_KEY] = self._replay_record

    def on_train_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        if not self._kinds or getattr(trainer, "fast_dev_run", False):
            return
        copies = []
        if "all" in self._kinds or ("gap" in self._kinds and (trainer.current_epoch + 1) % self.gap == 0):
            copies.append(f"step-{module.env_steps:09d}.ckpt")
        if "best" in self._kinds and self._improves(trainer):
            copies.append("best.ckpt")
        self._save_last(trainer, module)
        for name in copies if trainer.is_global_zero else []:
            with replacing(self.folder / name) as partial:
                shutil.copyfile(self.folder / "last.ckpt", partial)

    def on_stop_signal(self, trainer: pl.Trainer, module: Any) -> None:
        if self._kinds:
            self._save_last(trainer, module)

    def _save_last(self, trainer: pl.Trainer, module: Any) -> None:
        if self._is_new_run and trainer.is_global_zero:
            self._set_aside_earlier_run()
        self._is_new_run = False
        if self.replay:
            self._replay_record = saved_replay.write(trainer, module, self.folder)
        trainer.save_checkpoint(self.folder / "last.ckpt", weights_only=False)
        if self.replay and trainer.local_rank == 0:
            for path in saved_replay.files_in(self.folder, but=self._replay_record):
                path.unlink(missing_ok=True)

    def _stored_best(self) -> float | None:
        path = self.folder / "best.ckpt"
        return read_checkpoint(path).get(_SCORES_KEY, {}).get(self.monitor) if path.exists() else None

    def _improves(self, trainer: pl.Trainer) -> bool:
        if self.monitor not in trainer.callback_metrics:
            if self.monitor.startswith("train/"):  # No episode has ended yet.
                return False
            hint = checks.suggestion(self.monitor, trainer.callback_metrics)
            raise ValueError(f"Snapshot monitors {self.monitor!r}, which has not been logged.{hint}")
        score = float(trainer.callback_metrics[self.monitor])
        sign = -1 if "loss" in self.monitor.split("/") else 1
        if self._best is not None and not sign * score >= sign * self._best:
            return False
        self._best = score
        return True

    def _set_aside_earlier_run(self) -> None:
        """A new run neither overwrites another's snapshots nor mixes its own with them."""
        earlier = [path for name in ("last", "best", "step-*") for path in self.folder.glob(f"{name}.ckpt")]
        if earlier:
            candidates = (self.folder / f"earlier-{number}" for number in itertools.count(1))
            aside = next(folder for folder in candidates if not folder.exists())
            aside.mkdir()
            for path in [*earlier, *saved_replay.files_in(self.folder)]:
                os.replace(path, aside / path.name)
            logger.warning(f"Moved the snapshots of an earlier run to {aside}.")
