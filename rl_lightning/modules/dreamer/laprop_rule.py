"""LaProp's step on flat buffers, to be compiled as Adam's is."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from rl_lightning.training.updates.optimizers import FlatRule, views_like

_LEAST_NORM = 1e-3  # Or weights that start at 0 could never move.


class LaPropRule(FlatRule):
    def __init__(self, optimizer: Optimizer, group: dict[str, Any], gradient: Tensor) -> None:
        super().__init__(optimizer, group, gradient)
        self._mean = self._adopt("momentum_buffer", self._parameters)

    def _kind_of_decay(self) -> tuple[bool, bool]:
        return False, False

    def _settings_at(self, step: Any) -> tuple[Any, ...]:
        group = self._group
        (beta1, beta2), warmup = group["betas"], group["warmup_updates"]
        rate = float(group["lr"]) * (np.minimum((step - 1) / warmup, 1) if warmup else 1)
        corrected = rate / (1 - beta1**step), (1 - beta2**step) ** -0.5
        return 1 - beta1, beta2, 1 - beta2, *corrected, group["eps"], group["clip"] or math.inf

    def step(self) -> None:
        mean_rate, square_keep, square_rate, step_size, correction, epsilon, clip = (
            self._settings.tensor.unbind()
        )
        gradients = views_like(self._gradient, self._parameters)
        lengths, norms = (
            torch.stack([each.square().sum() for each in tensors]).sqrt()
            for tensors in (gradients, self._parameters)
        )
        for gradient, factor in zip(gradients, excess(lengths, norms, clip).reciprocal(), strict=True):
            gradient.mul_(factor)
        self._square.mul_(square_keep).addcmul_(self._gradient.square(), square_rate)
        self._mean.lerp_(self._gradient / (self._square.sqrt() * correction + epsilon), mean_rate)
        for parameter, mean in zip(self._parameters, views_like(self._mean, self._parameters), strict=True):
            parameter.addcmul_(mean, step_size, value=-1)


def excess(lengths: Tensor, norms: Tensor, clip: float | Tensor) -> Tensor:
    """By what factor gradients of these `lengths` are too long for weights of these `norms`, or else 1."""
    return (lengths / (clip * norms.clamp(min=_LEAST_NORM))).clamp(min=1)
