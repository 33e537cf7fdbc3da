"""Lets `EarlyStopping` and `ModelCheckpoint` watch metrics that not every epoch has."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from rl_lightning.core import checks
from rl_lightning.core.notices import logger
from rl_lightning.training.lightning.flags import callbacks_of
from rl_lightning.training.lightning.metrics import with_spread
from rl_lightning.training.lightning.package import pl
from rl_lightning.training.lightning.patching import shadowing

_OF_EPISODES = {*with_spread("train/return", [0]), *with_spread("train/length", [0])}
_CHECKS = {
    pl.callbacks.EarlyStopping: "_run_early_stopping_check",
    pl.callbacks.ModelCheckpoint: "_save_topk_checkpoint",
}


class Monitors(pl.Callback):
    """A check is skipped until its metric has a value. A metric that will never have one is refused."""

    def __init__(self) -> None:
        self._run = ExitStack()
        self._judged: dict[Any, Any] = {}

    def on_fit_start(self, trainer: pl.Trainer, module: Any) -> None:
        for kind, name in _CHECKS.items():
            for callback in callbacks_of(trainer):
                if isinstance(callback, kind) and vars(callback)["monitor"] not in (None, "step", "epoch"):
                    self._run.enter_context(
                        shadowing(callback, name, functools.partial(self._check, callback))
                    )

    def on_train_end(self, trainer: Any, module: Any) -> None:
        for callback, value in self._judged.items():
            if value is None and trainer.is_global_zero and not trainer.fast_dev_run:
                logger.warning(f"{type(callback).__name__} never got a value of {callback.monitor!r}.")

    def teardown(self, *_: Any, **__: Any) -> None:
        self._run.close()

    on_exception = teardown

    def _check(self, callback: Any, check: Callable[..., None], trainer: Any, *args: Any) -> None:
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
                f"{checks.suggestion(name, [*logged, *_OF_EPISODES])} If it comes later, {mend}. The metrics "
                f"are {', '.join(sorted(logged))}."
            )


def _may_come(name: str, trainer: Any) -> bool:
    if name.startswith("eval/"):
        return "/info/" in name
    is_learning = any(each.startswith("loss/") for each in trainer.callback_metrics)
    return name in _OF_EPISODES or name.startswith("info/") or not is_learning
