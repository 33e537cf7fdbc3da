"""LaProp's step on flat buffers, to be compiled as Adam's is. Eagerly it takes a third of an update."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from rl_lightning.compiler.program import CompiledProgram
from rl_lightning.modules.dreamer.laprop import LaProp, excess
from rl_lightning.training.updates.optimizers import FlatRule, trainable, views_like
from rl_lightning.training.updates.update import Update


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


class LaPropUpdate(Update):
    """With any other optimiser it is a plain `Update`."""

    def _follow_optimizer(self) -> None:
        optimizer = self.optimizer
        if not _has_flat_rule(optimizer):
            return super()._follow_optimizer()
        groups = [group for group in optimizer.param_groups if trainable(group)]
        if len(groups) != len(self._rules) or not all(
            rule.is_current(optimizer, group) for rule, group in zip(self._rules, groups, strict=True)
        ):
            pieces = zip(groups, self._group_gradients, strict=True)
            self._rules = [LaPropRule(optimizer, group, gradient) for group, gradient in pieces]
            self._step_program = CompiledProgram(self._step_flat, compiled=True, device=self._message.device)


def _has_flat_rule(optimizer: Optimizer) -> bool:
    hooks = (
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        _global_optimizer_pre_hooks,
        _global_optimizer_post_hooks,
    )
    if type(optimizer) is not LaProp or any(hooks) or "step" in vars(optimizer):
        return False
    return all(
        len({float(optimizer.state.get(weight, {}).get("step", 0)) for weight in weights}) <= 1
        and all(weight.dtype == torch.float32 for weight in weights)
        for weights in map(trainable, optimizer.param_groups)
    )
