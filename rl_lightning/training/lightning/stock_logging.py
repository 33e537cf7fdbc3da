"""Makes `self.log` and Lightning's own monitors follow env steps, as our metrics do."""

import functools
import itertools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from rl_lightning.training.lightning.flags import callbacks_of
from rl_lightning.training.lightning.package import pl
from rl_lightning.training.lightning.patching import View, shadowing

# Callbacks that write to the loggers by themselves, and the hooks in which they do.
_DIRECT_WRITERS = {
    pl.callbacks.LearningRateMonitor: ["on_train_batch_start", "on_train_epoch_start"],
    pl.callbacks.DeviceStatsMonitor: [
        f"on_{stage}_batch_{moment}"
        for stage in ("train", "validation", "test")
        for moment in ("start", "end")
    ],
}


class StockLogging(pl.Callback):
    def __init__(self) -> None:
        self._run = ExitStack()

    def setup(self, trainer: pl.Trainer, module: Any, stage: str) -> None:
        def log_metrics(log: Callable[..., None], metrics: Mapping[str, Any], step: Any = None) -> None:
            if "step" in metrics:  # Lightning's way to choose the axis.
                log(metrics)
            elif metrics:
                log({"epoch": trainer.current_epoch, **metrics}, module.env_steps)

        self._run.enter_context(shadowing(trainer._logger_connector, "log_metrics", log_metrics))
        for kind, hooks in _DIRECT_WRITERS.items():
            for callback in callbacks_of(trainer):
                for hook in hooks if isinstance(callback, kind) else ():
                    self._run.enter_context(shadowing(callback, hook, _with_loggers_at_env_step))

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        # For `self.log(on_epoch=True)`, every call weighs the same. Lightning cannot size our batches.
        trainer._results.batch_size = 1

    on_validation_batch_start = on_test_batch_start = on_train_batch_start

    def teardown(self, *_: Any, **__: Any) -> None:
        self._run.close()

    on_exception = teardown


def set_aside_earlier_logs(trainer: pl.Trainer) -> None:
    """A `CSVLogger` that is given a used folder, as on resuming, is about to delete the metrics in it."""
    for logger in trainer.loggers if trainer.local_rank == trainer.node_rank == 0 else ():
        if (
            isinstance(logger, pl.loggers.CSVLogger)
            and logger._version is not None
            and not logger._experiment
        ):
            files, folder = logger._fs, logger.log_dir
            if files.isfile(path := f"{folder}/metrics.csv"):
                names = (f"{folder}/earlier-{number}-metrics.csv" for number in itertools.count(1))
                files.mv(path, next(name for name in names if not files.exists(name)))


def _with_loggers_at_env_step(hook: Any, trainer: pl.Trainer, module: Any, *args: Any, **kwargs: Any) -> None:
    def log_metrics(logger: Any, metrics: Mapping[str, Any], step: Any = None) -> None:
        logger.log_metrics(metrics, step=module.env_steps)

    loggers = [View(each, log_metrics=functools.partial(log_metrics, each)) for each in trainer.loggers]
    hook(View(trainer, loggers=loggers), module, *args, **kwargs)
