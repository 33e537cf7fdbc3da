"""Makes `self.log` and Lightning's own callbacks work with env steps, and with metrics that come late."""

import functools
import itertools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from rl_lightning.core import checks
from rl_lightning.core.log import logger
from rl_lightning.training.algorithm import Algorithm
from rl_lightning.training.lightning.metrics import OF_EPISODES
from rl_lightning.training.lightning_package import Trainer, pl

# Callbacks that write to the loggers by themselves, and the hooks in which they do.
_DIRECT_WRITERS = {
    pl.callbacks.LearningRateMonitor: ["on_train_batch_start", "on_train_epoch_start"],
    pl.callbacks.DeviceStatsMonitor: [
        f"on_{stage}_batch_{moment}"
        for stage in ("train", "validation", "test")
        for moment in ("start", "end")
    ],
}
_CHECKS = {
    pl.callbacks.EarlyStopping: "_run_early_stopping_check",
    pl.callbacks.ModelCheckpoint: "_save_topk_checkpoint",
}


class _Shadowing(pl.Callback):
    """Stands in for methods of other objects, until the run ends."""

    def __init__(self) -> None:
        self._run = ExitStack()

    def teardown(self, *_: Any, **__: Any) -> None:
        self._run.close()

    on_exception = teardown

    def _shadow(self, owner: object, name: str, stand_in: Callable[..., Any]) -> None:
        """`stand_in` gets the method before the arguments of the call."""
        if (own := vars(owner).get(name)) is not None:
            self._run.callback(setattr, owner, name, own)
        else:
            self._run.callback(delattr, owner, name)
        method = getattr(owner, name)
        vars(owner)[name] = lambda *args, **kwargs: stand_in(method, *args, **kwargs)


class StockLogging(_Shadowing):
    def setup(self, trainer: Trainer, module: Algorithm, stage: str) -> None:
        def log_metrics(
            log: Callable[..., None], metrics: Mapping[str, Any], step: int | None = None
        ) -> None:
            if "step" in metrics:  # Lightning's way to choose the axis.
                log(metrics)
            elif metrics:
                log({"epoch": trainer.current_epoch, **metrics}, module.env_steps)

        self._shadow(trainer._logger_connector, "log_metrics", log_metrics)
        for kind, hooks in _DIRECT_WRITERS.items():
            for callback in trainer.callbacks:
                for hook in hooks if isinstance(callback, kind) else ():
                    self._shadow(callback, hook, _with_loggers_at_env_step)

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        # For `self.log(on_epoch=True)`, every call weighs the same. Lightning cannot size our batches.
        assert trainer._results is not None
        trainer._results.batch_size = 1

    on_validation_batch_start = on_test_batch_start = on_train_batch_start


def set_aside_earlier_logs(trainer: Trainer) -> None:
    """A `CSVLogger` that is given a used folder, as on resuming, is about to delete the metrics in it."""
    for each in trainer.loggers if trainer.local_rank == trainer.node_rank == 0 else ():
        if isinstance(each, pl.loggers.CSVLogger) and each._version is not None and not each._experiment:
            files, folder = each._fs, each.log_dir
            if files.isfile(path := f"{folder}/metrics.csv"):
                names = (f"{folder}/earlier-{number}-metrics.csv" for number in itertools.count(1))
                files.mv(path, next(name for name in names if not files.exists(name)))


def _with_loggers_at_env_step(
    hook: Callable[..., None], trainer: Trainer, module: Algorithm, *args: Any, **kwargs: Any
) -> None:
    def log_metrics(target: pl.loggers.Logger, metrics: dict[str, float], step: int | None = None) -> None:
        target.log_metrics(metrics, step=module.env_steps)

    loggers = [_View(each, log_metrics=functools.partial(log_metrics, each)) for each in trainer.loggers]
    hook(_View(trainer, loggers=loggers), module, *args, **kwargs)


class Monitors(_Shadowing):
    """`EarlyStopping` and `ModelCheckpoint` wait for their metric. One that will never come is refused."""

    def __init__(self) -> None:
        super().__init__()
        self._judged: dict[Any, Any] = {}

    def on_fit_start(self, trainer: Trainer, module: Algorithm) -> None:
        for kind, name in _CHECKS.items():
            for callback in trainer.callbacks:
                if isinstance(callback, kind) and vars(callback)["monitor"] not in (None, "step", "epoch"):
                    self._shadow(callback, name, functools.partial(self._check, callback))

    def on_train_end(self, trainer: Trainer, module: Algorithm) -> None:
        for callback, value in self._judged.items():
            if value is None and trainer.is_global_zero and not trainer.fast_dev_run:
                logger.warning(f"{type(callback).__name__} never got a value of {callback.monitor!r}.")

    def _check(self, callback: Any, check: Callable[..., None], trainer: Trainer, *args: Any) -> None:
        name, logged = callback.monitor, trainer.callback_metrics
        self._judged.setdefault(callback, None)
        if name in logged:
            # The last value stays on offer, and would use up the patience while one long episode goes on.
            if logged[name] is not self._judged[callback] or not hasattr(callback, "patience"):
                self._judged[callback] = logged[name]
                check(trainer, *args)
        elif getattr(callback, "strict", True) and not (trainer.fast_dev_run or _may_come(name, trainer)):
            mend = "pass strict=False" if hasattr(callback, "strict") else "log it from the first epoch on"
            raise ValueError(
                f"{type(callback).__name__} monitors {name!r}, which has not been logged."
                f"{checks.suggestion(name, [*logged, *OF_EPISODES])} If it comes later, {mend}. The metrics "
                f"are {', '.join(sorted(logged))}."
            )


def _may_come(name: str, trainer: Trainer) -> bool:
    if name.startswith("eval/"):
        return "/info/" in name
    is_learning = any(each.startswith("loss/") for each in trainer.callback_metrics)
    return name in OF_EPISODES or name.startswith("info/") or not is_learning


class _View:
    """An object, with other values for some of its attributes."""

    def __init__(self, original: object, **attributes: Any) -> None:
        vars(self).update(attributes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
