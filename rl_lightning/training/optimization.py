"""A module's choice of optimiser, and its learning rate over a run."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from rl_lightning.core import checks, recipes
from rl_lightning.core.schedules import Schedule, ScheduleLike
from rl_lightning.training.lightning_package import pl
from rl_lightning.training.updates.update import Update


class Optimization:
    _in_use: list[Optimizer]

    def __init__(
        self,
        factory: Callable[..., Optimizer],
        kwargs: Mapping[str, Any] | None,
        learning_rate: ScheduleLike,
        default_eps: float,
    ) -> None:
        self.factory = factory
        self.learning_rate = Schedule("learning_rate", learning_rate)
        if "lr" in (kwargs or {}):
            raise ValueError("optimizer_kwargs must not hold lr. Set learning_rate instead.")
        defaults = {"eps": default_eps} if self.factory in (torch.optim.Adam, torch.optim.RMSprop) else {}
        self._kwargs = {**defaults, **(kwargs or {})}
        self.release()

    def make(self, parameters: Iterable[Tensor]) -> Optimizer:
        return self.factory(parameters, lr=self.learning_rate(1.0), **self._kwargs)

    def follow(self, optimizers: Sequence[Optimizer], nominal_rate: object = None) -> None:
        """Note each new group's rate as a multiple of the schedule's first, to keep it in that proportion.

        Args:
            nominal_rate: the module's `learning_rate`, from which a subclass may make optimisers of its own.
        """
        self._in_use = self._in_use or list(optimizers)
        for optimizer in optimizers:
            scales = self._scales.setdefault(optimizer, [])
            for group in optimizer.param_groups[len(scales) :]:
                rate, start = float(group["lr"]), self.learning_rate(1.0)
                is_nominal = self.learning_rate.is_constant and rate == nominal_rate
                scales.append(rate / start if start and not is_nominal else 1.0)

    def hand_over(self, trainer: pl.Trainer, updates: Sequence[Update]) -> None:
        """To optimisers that a callback has put in the place of the Trainer's."""
        if self._in_use == trainer.optimizers:
            return
        if len(self._in_use) != len(trainer.optimizers):
            raise ValueError(
                f"trainer.optimizers held {len(self._in_use)}, and now holds {len(trainer.optimizers)}. "
                "Replace an optimiser by one other, or give it more weights with add_param_group."
            )
        successors = dict(zip(self._in_use, trainer.optimizers, strict=True))
        for update in updates:
            update.optimizer = successors.get(update.optimizer, update.optimizer)
        self._in_use = list(trainer.optimizers)
        trainer.optimizers = list(self._in_use)  # Lightning wraps them anew.

    def change_rate(self, learning_rate: ScheduleLike, optimizers: Sequence[Optimizer]) -> None:
        """`optimizers` get it at the next `anneal`."""
        self.follow(optimizers)
        self.learning_rate = Schedule("learning_rate", learning_rate)
        for optimizer in optimizers:  # For groups that are added later.
            optimizer.defaults["lr"] = self._scales[optimizer][0] * self.learning_rate(1.0)
        self.is_changing = bool(optimizers) or not self.learning_rate.is_constant

    def anneal(self, optimizers: Sequence[Optimizer], remaining: float) -> None:
        self.follow(optimizers)
        rate = self.learning_rate(remaining)
        for optimizer, scales in self._scales.items():
            for group, scale in zip(optimizer.param_groups, scales, strict=False):
                group["lr"] = scale * rate
        self.is_changing = not self.learning_rate.is_constant

    def release(self) -> None:
        self._in_use = []
        # By place, since `load_state_dict` makes an optimiser's groups anew.
        self._scales: WeakKeyDictionary[Optimizer, list[float]] = WeakKeyDictionary()
        self.is_changing = not self.learning_rate.is_constant
        """Whether `anneal` has work. A constant rate is left to whoever else sets the groups'."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_scales", "_in_use")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.release()


def check_learning_rate(name: str, value: ScheduleLike) -> ScheduleLike:
    """A constant one reads back as a number, so that `module.learning_rate /= 2` works."""
    schedule = Schedule(name, value)
    return schedule(1.0) if schedule.is_constant else value


def find_optimizer(name: str, optimizer: recipes.FactoryLike) -> Callable[..., Optimizer]:
    if isinstance(optimizer, str) and "." not in optimizer and ":" not in optimizer:
        stock = {
            name.lower(): value
            for name, value in vars(torch.optim).items()
            if inspect.isclass(value) and issubclass(value, Optimizer) and value is not Optimizer
        }
        optimizer = stock[checks.choice(name, optimizer.lower(), sorted(stock))]
    if optimizer is torch.optim.SparseAdam:
        raise ValueError("SparseAdam needs sparse gradients, and ours are dense. Use Adam.")
    return recipes.import_factory(name, optimizer)
