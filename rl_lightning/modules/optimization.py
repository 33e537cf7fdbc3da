"""A module's choice of optimiser, and its learning rate over a run."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rl_lightning.core import checks, recipes
from rl_lightning.core.schedules import Schedule, ScheduleLike


class Optimization:
    def __init__(
        self,
        optimizer: recipes.FactoryLike,
        kwargs: Mapping[str, Any] | None,
        learning_rate: ScheduleLike,
        usual_eps: float,
    ) -> None:
        self.factory = _find_optimizer(optimizer)
        self.learning_rate = Schedule("learning_rate", learning_rate)
        if "lr" in (kwargs or {}):
            raise ValueError("optimizer_kwargs must not hold lr. Set learning_rate instead.")
        usual = {"eps": usual_eps} if self.factory in (torch.optim.Adam, torch.optim.RMSprop) else {}
        self._kwargs = {**usual, **(kwargs or {})}
        self._groups: list[tuple[dict[str, Any], float]] = []

    def make(self, parameters: Iterable[Tensor]) -> Optimizer:
        return self.factory(parameters, lr=self.learning_rate(1.0), **self._kwargs)

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Put these optimisers on the schedule. Groups with rates of their own stay in proportion."""
        self._groups = []
        if optimizers and not self.learning_rate.is_constant:
            start = self.learning_rate(1.0)
            groups = [group for optimizer in optimizers for group in optimizer.param_groups]
            self._groups = [(group, float(group["lr"]) / start if start else 1.0) for group in groups]

    def anneal(self, remaining: float) -> None:
        for group, scale in self._groups:
            group["lr"] = scale * self.learning_rate(remaining)


def _find_optimizer(optimizer: recipes.FactoryLike) -> Callable[..., Optimizer]:
    if isinstance(optimizer, str) and "." not in optimizer and ":" not in optimizer:
        stock = {
            name.lower(): value
            for name, value in vars(torch.optim).items()
            if inspect.isclass(value) and issubclass(value, Optimizer) and value is not Optimizer
        }
        optimizer = stock[checks.choice("optimizer", optimizer.lower(), sorted(stock))]
    if optimizer is torch.optim.SparseAdam:
        raise ValueError("SparseAdam needs sparse gradients, and ours are dense. Use Adam.")
    return recipes.import_factory("optimizer", optimizer)
