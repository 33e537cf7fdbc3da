"""Keeps a run's `status.json` up to date, for sweeps and plots."""

import contextlib
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from rl_lightning.experiments.results import records
from rl_lightning.training.lightning.reporter import Reporter
from rl_lightning.training.lightning_package import Trainer, pl
from rl_lightning.training.module import RLModule

_PERIOD_SECONDS = 2.0


class RunStatus(pl.Callback):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._state: str | None = None
        self._written_at = 0.0

    def on_train_start(self, trainer: Trainer, module: RLModule) -> None:
        self._write(trainer, module, "running")

    def on_train_batch_end(self, trainer: Trainer, module: RLModule, *_: Any) -> None:
        if time.monotonic() - self._written_at > _PERIOD_SECONDS:
            self._write(trainer, module, "running")

    def on_stop_signal(self, trainer: Trainer, module: RLModule) -> None:
        with contextlib.suppress(OSError):  # The snapshot matters more, and may come after this.
            self._write(trainer, module, "stopped")

    def on_train_end(self, trainer: Trainer, module: RLModule) -> None:
        if self._state == "running":
            self._write(trainer, module, "finished")

    def on_exception(self, trainer: Trainer, module: RLModule, exception: BaseException) -> None:
        if self._state != "running":
            return
        said = str(exception).strip().splitlines()
        with contextlib.suppress(OSError):
            if isinstance(exception, KeyboardInterrupt | SystemExit):
                self._write(trainer, module, "stopped")
            else:
                self._write(
                    trainer, module, "failed", error=": ".join([type(exception).__name__, *said[-1:]])
                )

    def _write(self, trainer: Trainer, module: RLModule, state: str, **facts: Any) -> None:
        if state == "running" and self._state is None:
            self._total_steps = module.source.plan.horizon  # After an error, the module has no source.
        self._state, self._written_at = state, time.monotonic()
        if trainer.is_global_zero:
            returns = next(each for each in trainer.callbacks if isinstance(each, Reporter)).recent_returns
            facts |= {"env_steps": module.env_steps, "total_steps": self._total_steps}
            records.write_status(
                self._folder, state, **facts, train_return=fmean(returns) if returns else None
            )
