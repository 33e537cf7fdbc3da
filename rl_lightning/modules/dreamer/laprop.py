"""LaProp (Ziyin et al. 2020, arXiv:2002.04839), with the clipping and the warm-up that DreamerV3 gives it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from rl_lightning.core import checks
from rl_lightning.modules.dreamer.laprop_rule import LaPropRule, excess


class LaProp(Optimizer):
    """Divides each gradient by its running size, and only then averages it. Adam does it the other way round.

    Args:
        betas: the decay of that average, and of the running square.
        clip: no tensor's gradient is longer than this share of the tensor (Brock et al. 2021), or None.
        warmup_updates: the rate rises from 0 over this many steps.
    """

    flat_rule = LaPropRule

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 4e-5,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-20,
        clip: float | None = 0.3,
        warmup_updates: int = 0,
    ) -> None:
        if not (isinstance(betas, list | tuple) and len(betas) == 2 and all(0 <= each < 1 for each in betas)):
            raise ValueError(f"betas must be two numbers from 0 to under 1, not {betas!r}.")
        defaults = {
            "lr": checks.number("lr", lr, 0),
            "betas": tuple(betas),
            "eps": checks.number("eps", eps, 1e-30),
            "clip": checks.optional_positive("clip", clip),
            "warmup_updates": checks.count("warmup_updates", warmup_updates, 0),
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._step(group, weights)
        return loss

    def _step(self, group: dict[str, Any], weights: list[Any]) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), device="cpu")
                state["momentum_buffer"], state["square_avg"] = (torch.zeros_like(weight) for _ in range(2))
        steps = [float(state["step"].add_(1)) for state in states]
        means, squares = ([state[name] for state in states] for name in ("momentum_buffer", "square_avg"))
        gradients: Any = [weight.grad for weight in weights]
        if group["clip"] is not None:
            lengths, norms = (torch.stack(torch._foreach_norm(each)) for each in (gradients, weights))
            gradients = torch._foreach_div(gradients, excess(lengths, norms, group["clip"]).unbind())

        (beta1, beta2), warmup = group["betas"], group["warmup_updates"]
        torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), 1 - beta2)
        sizes = torch._foreach_div(squares, [1 - beta2**step for step in steps])
        torch._foreach_sqrt_(sizes)
        torch._foreach_add_(sizes, group["eps"])
        torch._foreach_lerp_(means, torch._foreach_div(gradients, sizes), 1 - beta1)
        for weight, mean, step in zip(weights, means, steps, strict=True):
            rate = float(group["lr"]) * (min((step - 1) / warmup, 1) if warmup else 1)
            weight.add_(mean, alpha=-rate / (1 - beta1**step))
