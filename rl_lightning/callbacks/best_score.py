"""Tells whether an epoch is a run's best so far."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rl_lightning.callbacks.evaluation import Evaluation
from rl_lightning.core import checks
from rl_lightning.training.lightning import metrics
from rl_lightning.training.lightning.checkpoints import read_checkpoint
from rl_lightning.training.lightning_package import Trainer
from rl_lightning.training.module import RLModule

_SCORES_KEY = "best_scores"


class BestScore:
    """Rank 0's value decides, since those of `self.log` may differ between ranks."""

    def __init__(self, trainer: Trainer, monitor: str) -> None:
        prefixes = tuple(each.prefix for each in trainer.callbacks if isinstance(each, Evaluation))
        is_of_evaluation = (
            monitor.startswith("eval/") and monitor.endswith("/return") and "/info/" not in monitor
        )
        if is_of_evaluation and monitor.removesuffix("return") not in prefixes:
            raise ValueError(f"Snapshot's best mode needs {monitor}. Add an Evaluation, or set monitor.")
        self._monitor = monitor
        self._sign = -1 if "loss" in monitor.lower() else 1
        self._score: float | None = None
        self._is_awaited = False

    def go_on_from(self, path: Path) -> None:
        """The best snapshot itself, since the run may have resumed from an older one."""
        self._score = read_checkpoint(path).get(_SCORES_KEY, {}).get(self._monitor)

    def record_in(self, checkpoint: dict[str, Any]) -> None:
        if self._score is not None:
            checkpoint.setdefault(_SCORES_KEY, {})[self._monitor] = self._score

    def improves(self, trainer: Trainer, module: RLModule) -> bool:
        logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
        logged, best = trainer.strategy.broadcast((logged, self._score))
        self._is_awaited = self._monitor not in logged
        if self._is_awaited:
            awaits_episode = not module.source.plan.is_offline and "train/return" not in logged
            if self._monitor.startswith("eval/") or (module.updates and not awaits_episode):
                self._refuse(logged)
            return False
        score = logged[self._monitor]
        if math.isnan(score) or (best is not None and self._sign * score < self._sign * best):
            return False
        self._score = score
        return True

    def finish(self, trainer: Trainer) -> None:
        if self._is_awaited:
            self._refuse(trainer.callback_metrics)

    def _refuse(self, logged: Collection[str]) -> None:
        if self._monitor not in metrics.OF_EPISODES:
            hint = checks.suggestion(self._monitor, logged) or f" There are: {', '.join(sorted(logged))}."
            raise ValueError(f"Snapshot monitors {self._monitor!r}, which has not been logged.{hint}")
