"""Logs a module's losses on held-out data."""

from statistics import fmean
from typing import Any

from rl_lightning.training.lightning import metrics
from rl_lightning.training.lightning.package import pl


class HeldOutLosses(pl.Callback):
    """Averages what `validation_step` returns. Every rank has the same minibatches."""

    def __init__(self) -> None:
        self._rows: list[dict[str, float]] = []

    def on_validation_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, *_: Any) -> None:
        if outputs and module.source.plan.validates:
            self._rows.append(outputs)

    def on_validation_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        rows, self._rows = self._rows, []
        if not rows:
            return
        means = {name: fmean(row[name] for row in rows) for name in rows[0]}
        losses = {f"val/loss/{name}": mean for name, mean in means.items() if "/" not in name}
        others = {f"val/{name.partition('/')[2]}": mean for name, mean in means.items() if "/" in name}
        metrics.report(trainer, module, {"val/loss": sum(losses.values()), **losses, **others})

    on_test_batch_end: Any = on_validation_batch_end
    on_test_epoch_end: Any = on_validation_epoch_end
