"""Copies of a policy, and their weights."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rl_lightning.compiler.guards import Guards, disturb
from rl_lightning.core.devices import CPU
from rl_lightning.core.policy import Policy
from rl_lightning.samplers.attribute_walk import AttributeWalk

_NUMPYS_TYPES = (torch.float32, torch.int64, torch.bool)


def acting_copy(policy: Policy) -> Policy:
    """An independent copy on the CPU, with dropout and batch statistics off."""
    contents = AttributeWalk({id(weight) for weight in PolicyParts(policy).weights()})
    contents.follow(policy, None, Guards())
    contents.finish()
    with torch.no_grad():  # Or a scripted layer's copy would have a graph.
        return copy.deepcopy(policy, contents.copies(CPU)).cpu().eval().requires_grad_(False)


class Edit(Protocol):
    def make(self, parts: "PolicyParts") -> bool:
        """Returns whether the policy's layers or weights may now be other ones."""


class PolicyParts:
    """A policy's layers and weights, in an order that all its copies share.

    Args:
        device: where a copy that is changed by `apply` acts.
    """

    def __init__(self, policy: Policy, device: torch.device = CPU) -> None:
        self.policy, self._device = policy, device
        self.version = 0
        """It rises when the layers or weights become other ones."""
        self._find()

    def weights(self) -> list[Tensor]:
        """Parameters and buffers."""
        return [registry[name] for registry, name in self._places]

    def all(self) -> list[Any]:
        return [*self.modules, *self.weights()]

    def apply(self, changes: Sequence[Edit]) -> None:
        if changes:
            if sum(change.make(self) for change in changes):
                self.policy.to(self._device).eval().requires_grad_(False)
                self._find()
            disturb()

    def _find(self) -> None:
        self.modules = list(self.policy.modules())
        registries: list[Any] = [each for part in self.modules for each in (part._parameters, part._buffers)]
        self._places = [
            (each, name) for each in registries for name, weight in each.items() if weight is not None
        ]
        self.version += 1


def copy_weights(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Neither may need gradients."""
    torch._foreach_copy_(targets, sources)


def repeated_copy(targets: list[Tensor], sources: list[Tensor]) -> Callable[[], None]:
    """`copy_weights` for every few env steps. NumPy starts a small copy in half of the time."""
    if not all(each.is_cpu and each.dtype in _NUMPYS_TYPES for each in (*targets, *sources)):
        return functools.partial(copy_weights, targets, sources)
    pairs = [(target.numpy(), source.numpy()) for target, source in zip(targets, sources, strict=True)]

    def copy_arrays() -> None:
        for target, source in pairs:
            target[...] = source

    return copy_arrays


def tensors_like(weights: list[Tensor], memory: Iterable[np.ndarray]) -> list[Tensor]:
    """Views of arrays of bytes, in which weights travel, since NumPy lacks some of their dtypes."""
    return [
        torch.from_numpy(array)[: weight.nbytes].view(weight.dtype).view(weight.shape)
        for weight, array in zip(weights, memory, strict=True)
    ]
