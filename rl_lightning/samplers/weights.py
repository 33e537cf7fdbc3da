"""Copies of a policy, and keeping them up to date."""

import copy
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.policy import Policy


def acting_copy(policy: Policy) -> Policy:
    """An independent copy on the CPU, with dropout and batch statistics off."""
    # Results that a layer has kept from its last forward pass cannot be deep-copied with their graph.
    detached = {
        id(value): value.detach().clone()
        for module in policy.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(policy, detached).cpu().eval().requires_grad_(False)


def weights_of(policy: Policy) -> list[Tensor]:
    return [*policy.parameters(), *policy.buffers()]


class WeightCopier:
    """Copies a policy's weights into `targets`. None is the policy of the last call."""

    def __init__(self) -> None:
        self._sources: list[Tensor] = []

    def __call__(self, policy: Policy | None, targets: list[Tensor]) -> None:
        if policy is not None:
            self._sources = [weight.detach() for weight in weights_of(policy)]
        copy_weights(targets, self._sources)


def copy_weights(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Neither may need gradients."""
    torch._foreach_copy_(targets, sources)


def tensors_like(weights: list[Tensor], memory: Iterable[np.ndarray]) -> list[Tensor]:
    """Views of arrays of bytes, in which weights travel, since NumPy lacks some of their dtypes."""
    return [
        torch.from_numpy(array)[: weight.nbytes].view(weight.dtype).view(weight.shape)
        for weight, array in zip(weights, memory, strict=True)
    ]
