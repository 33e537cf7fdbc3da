"""A progress bar in env steps."""

import sys
from statistics import fmean
from typing import Any

from tqdm.auto import tqdm

from rl_lightning.training.algorithm import Algorithm
from rl_lightning.training.lightning.reporter import Reporter
from rl_lightning.training.lightning_package import Trainer, pl

_WITH_END = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps, {rate_fmt}, {remaining} left{postfix}"
_ENDLESS = "{n_fmt} steps, {rate_fmt}, {elapsed}{postfix}"


class StepsBar(pl.callbacks.ProgressBar):
    """One bar for the whole run. Lightning's own count batches within an epoch, which says little here."""

    def __init__(self, is_enabled: bool = True) -> None:
        super().__init__()
        self.is_enabled = is_enabled
        self._bar: Any = None

    def enable(self) -> None:
        self.is_enabled = True

    def disable(self) -> None:
        self.is_enabled = False

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        if self.is_enabled:
            tqdm.write(sep.join(map(str, args)), **kwargs)

    def on_train_batch_end(self, trainer: Trainer, module: Algorithm, *_: Any) -> None:
        if not self.is_enabled:
            return
        if self._bar is None:  # Not before now, so that start-up and its messages stay out of the bar.
            self._open(module)
            self._describe(trainer)
        if self._bar.update(self._steps(module) - self._bar.n):
            self._describe(trainer)

    def on_train_end(self, trainer: Trainer, module: Algorithm) -> None:
        if self._bar is not None:
            self._describe(trainer)
        self._close()

    def on_exception(self, *_: Any) -> None:
        self._close()

    @staticmethod
    def _steps(module: Algorithm) -> int:
        """The last collection may overshoot the end."""
        return min(module.env_steps, module.source.plan.horizon or module.env_steps)

    def _open(self, module: Algorithm) -> None:
        horizon = module.source.plan.horizon
        is_watched = sys.stdout.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            total=horizon,
            initial=self._steps(module),
            unit=" steps",
            unit_scale=True,
            bar_format=_WITH_END if horizon else _ENDLESS,
            dynamic_ncols=True,
            smoothing=0.05,
            mininterval=0.2 if is_watched else 5,  # A log file keeps every redraw.
            miniters=0,
            file=sys.stdout,
        )

    def _describe(self, trainer: Trainer) -> None:
        reporter = next(each for each in trainer.callbacks if isinstance(each, Reporter))
        shown: dict[str, Any] = {"return": fmean(reporter.recent_returns)} if reporter.recent_returns else {}
        for label, name in (("eval", "eval/return"), ("val loss", "val/loss")):
            if name in trainer.callback_metrics:
                shown[label] = trainer.callback_metrics[name]
        shown |= trainer.progress_bar_metrics
        self._bar.set_postfix_str(", ".join(f"{name} {float(value):.5g}" for name, value in shown.items()))

    def _close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()
