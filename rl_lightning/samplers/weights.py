"""Copies of a policy, and keeping them up to date."""

import copy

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
    """Copies a policy's weights into `targets`."""

    def __init__(self, targets: list[Tensor]) -> None:
        self._targets = targets
        self._sources: list[Tensor] = []

    def __call__(self, policy: Policy | None) -> None:
        if policy is not None:
            self._sources = [weight.detach() for weight in weights_of(policy)]
        copy_weights(self._targets, self._sources)


def copy_weights(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Neither may need gradients."""
    torch._foreach_copy_(targets, sources)
