"""Makes Lightning's `WeightAveraging` work: what is scored, filmed and saved is the average."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_swa_avg_fn

from rl_lightning.training.algorithm import Algorithm
from rl_lightning.training.lightning_package import Trainer, pl


class AveragedWeights(pl.Callback):
    """Comes before the averaging callback, whose average it keeps sound."""

    def __init__(self, averaging: pl.callbacks.WeightAveraging) -> None:
        self._averaging = averaging

    def setup(self, trainer: Trainer, module: Algorithm, stage: str) -> None:
        self._averaging._average_model = None  # That of an earlier `fit` would be scored in `validate`.

    def on_fit_start(self, trainer: Trainer, module: Algorithm) -> None:
        average = self._averaging._average_model
        assert average is not None
        if average.multi_avg_fn is None:
            average.avg_fn = functools.partial(_average_one, average.avg_fn or get_swa_avg_fn())
        else:
            average.multi_avg_fn = functools.partial(_average_many, average.multi_avg_fn)

    def _follow_until_started(self, trainer: Trainer, module: Algorithm, *_: Any) -> None:
        """Until its first update, the average would be the untrained network."""
        average = self._averaging._average_model
        if average is not None and not average.n_averaged:
            average.update_parameters(module)
            average.n_averaged.zero_()

    on_train_start = on_train_epoch_end = on_train_end = _follow_until_started  # type: ignore[assignment]
    on_validation_epoch_start = on_save_checkpoint = _follow_until_started  # type: ignore[assignment]


class PlayAverage(pl.Callback):
    """The callbacks between this one and its `end` find the average in the module at the end of an epoch."""

    def __init__(self, averaging: pl.callbacks.WeightAveraging) -> None:
        self._averaging = averaging
        self.end = ResumeTraining()

    def on_train_epoch_end(self, trainer: Trainer, module: Algorithm) -> None:
        self._averaging._swap_models(module)
        self.end.swapped.callback(self._averaging._swap_models, module)

    def on_save_checkpoint(self, trainer: Trainer, module: Algorithm, checkpoint: dict[str, Any]) -> None:
        if (current := checkpoint.get("current_model_state")) is not None:
            # The averaged copy has the step counts and settings of the moment at which it was made.
            checkpoint["state_dict"] |= {
                name: each for name, each in current.items() if not torch.is_tensor(each)
            }

    def on_exception(self, *_: Any) -> None:
        self.end.swapped.close()


class ResumeTraining(pl.Callback):
    def __init__(self) -> None:
        self.swapped = ExitStack()

    def on_train_epoch_end(self, *_: Any) -> None:
        self.swapped.close()


def _average_one(function: Callable[..., Tensor], average: Tensor, current: Tensor, count: Tensor) -> Tensor:
    """Counters, flags and indexes have no mean, and rounding must not move a constant."""
    if not average.is_floating_point():
        return current
    return torch.where(average == current, current, function(average, current, count))


def _average_many(
    function: Callable[..., None], averages: list[Tensor], current: list[Tensor], count: Tensor
) -> None:
    if averages[0].is_floating_point():
        function(averages, current, count)
    else:
        torch._foreach_copy_(averages, current)
