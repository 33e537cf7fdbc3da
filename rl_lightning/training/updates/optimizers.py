"""Adam, AdamW and RMSprop as a few operations on flat buffers, in a form that can be compiled.

The stock optimiser stays the owner of its settings and its state, so checkpoints and callbacks see nothing
unusual, and it can take over at any step.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer, RMSprop
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from rl_lightning.core.devices import HostToDevice

_UNCOVERED_OPTIONS = ("amsgrad", "capturable", "centered", "differentiable", "maximize")


def views_like(flat: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    pieces = flat.split([parameter.numel() for parameter in parameters])
    return [piece.view(parameter.shape) for piece, parameter in zip(pieces, parameters, strict=True)]


def trainable(group: dict[str, Any]) -> list[Tensor]:
    return [parameter for parameter in group["params"] if parameter.requires_grad]


def has_flat_rule(optimizer: Optimizer) -> bool:
    """Another class of optimiser may name a subclass of `FlatRule` as its `flat_rule`."""
    has_hooks = (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or "step" in vars(optimizer)
    )
    return (
        (type(optimizer) in (Adam, AdamW, RMSprop) or "flat_rule" in vars(type(optimizer)))
        and not has_hooks
        and all(_covers(optimizer, group) for group in optimizer.param_groups)
    )


def _covers(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    steps = {float(optimizer.state.get(parameter, {}).get("step", 0)) for parameter in trainable(group)}
    return (
        len(steps) <= 1
        and not (group.get("fused") and group["params"][0].is_cuda)  # Which counts its steps on the GPU.
        and not any(group.get(option) for option in (*_UNCOVERED_OPTIONS, "momentum"))
        and all(parameter.dtype == torch.float32 for parameter in group["params"])
    )


class FlatRule:
    """The step of one parameter group. Call `advance`, and then `step`, which can be compiled."""

    def __init__(self, optimizer: Optimizer, group: dict[str, Any], gradient: Tensor) -> None:
        self._optimizer = optimizer
        self._group = group
        self._parameters = trainable(group)
        self._gradient = gradient
        self._is_adam = isinstance(optimizer, Adam | AdamW)
        self._decays, self._is_decoupled = self._kind_of_decay()
        self._views: list[tuple[Tensor, str, Tensor, int]] = []
        self._mean = self._adopt("exp_avg", self._parameters) if self._is_adam else gradient
        self._square = self._adopt("exp_avg_sq" if self._is_adam else "square_avg", self._parameters)
        self._steps = self._adopt("step", [torch.zeros(())] * len(self._parameters)).numpy()  # On the CPU.
        # Settings live in a tensor, so that a schedule changes data and never the compiled code.
        self._settings = HostToDevice(np.zeros(7, np.float32), gradient.device)

    def _adopt(self, name: str, shapes: Sequence[Tensor]) -> Tensor:
        """Move one kind of the optimiser's state into a flat buffer, and leave views of it in its place."""
        flat = torch.zeros(sum(shape.numel() for shape in shapes), device=shapes[0].device)
        for parameter, view in zip(self._parameters, views_like(flat, shapes), strict=True):
            state = self._optimizer.state[parameter]
            state[name] = view.copy_(state[name]) if name in state else view
            self._views.append((parameter, name, view, view.data_ptr()))
        return flat

    def _kind_of_decay(self) -> tuple[bool, bool]:
        is_adamw = isinstance(self._optimizer, AdamW)
        return bool(self._group["weight_decay"]), self._group.get("decoupled_weight_decay", is_adamw)

    def is_current(self, optimizer: Optimizer, group: dict[str, Any]) -> bool:
        """Whether it is still the rule for this group, whose state is still in its buffers."""
        return (
            optimizer is self._optimizer
            and group is self._group
            and (self._decays, self._is_decoupled) == self._kind_of_decay()
            and all(
                optimizer.state[parameter].get(name) is view and view.data_ptr() == address
                for parameter, name, view, address in self._views
            )
        )

    def advance(self) -> None:
        self._steps.fill(step := self._steps.item(0) + 1)
        self._settings.array[:] = self._settings_at(step)
        self._settings.send()

    def feed(self, count: int) -> tuple[Tensor, np.ndarray]:
        """In place of `advance`: what it would write for each of the next steps. Follow it with `skip`."""
        columns = self._settings_at(np.arange(1, count + 1) + float(self._steps[0]))
        return self._settings.tensor, np.stack(
            np.broadcast_arrays(*columns, np.empty(count))[:-1], 1, dtype="f"
        )

    def skip(self, count: int) -> None:
        self._steps += count

    def _settings_at(self, step: Any) -> tuple[Any, ...]:
        group = self._group
        rate, decay = float(group["lr"]), group["weight_decay"]
        if self._is_adam:
            beta1, beta2 = map(float, group["betas"])
            step_size, root_correction = rate / (1 - beta1**step), (1 - beta2**step) ** 0.5
        else:
            beta1, beta2, step_size, root_correction = 0.0, group["alpha"], rate, 1.0
        epsilon = group["eps"] * root_correction
        return 1 - beta1, beta2, 1 - beta2, step_size * root_correction, epsilon, decay, 1 - rate * decay

    def step(self) -> None:
        mean_rate, square_keep, square_rate, step_size, epsilon, decay, shrink = (
            self._settings.tensor.unbind()
        )
        if self._decays:
            gradients = views_like(self._gradient, self._parameters)
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                if self._is_decoupled:
                    parameter.mul_(shrink)
                else:
                    gradient.addcmul_(parameter, decay)
        if self._is_adam:
            self._mean.lerp_(self._gradient, mean_rate)
        self._square.mul_(square_keep).addcmul_(self._gradient.square(), square_rate)
        direction = self._square.sqrt().add_(epsilon).reciprocal_().mul_(self._mean)
        for parameter, change in zip(self._parameters, views_like(direction, self._parameters), strict=True):
            parameter.addcmul_(change, step_size, value=-1)
