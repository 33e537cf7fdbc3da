"""PPO under a limit on cost, with a PID-controlled multiplier (Stooke et al. 2020, arXiv:2007.03964)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core import checks
from rl_lightning.core.contracts import DataNeeds
from rl_lightning.core.declarations import setting
from rl_lightning.modules.ppo.module import PPOModule
from rl_lightning.nn import Outputs, Spec, masked_mean, returns_so_far

_COST = "the step's cost, as a number. The third of six values from `step` does as well"
_UNKNOWN = torch.finfo(torch.float32).max / 2


def _check_gains(name: str, gains: Any) -> tuple[float, ...]:
    if not isinstance(gains, list | tuple) or len(gains) != 3:
        raise ValueError(f"{name} must be three numbers, such as [0.1, 0.01, 0.01], not {gains!r}.")
    return tuple(checks.number(f"Each of {name}", gain, 0) for gain in gains)


def _check_scale(name: str, value: Any) -> float:
    if not (scale := checks.number(name, value, 0)):
        raise ValueError(f"{name} divides costs, so it must be above 0. 1 leaves them as they are.")
    return scale


def _check_smoothing(name: str, value: Any) -> float:
    if (share := checks.number(name, value, 0, 1)) == 1:
        raise ValueError(f"{name} must be below 1, or the averages would never move. 0 is no smoothing.")
    return share


class ConstrainedPPOModule(PPOModule):
    """Maximises return while the mean cost of an episode stays within a limit.

    The cost is `info["cost"]`, or the third of six values from `step`.
    """

    cost_limit: float = setting(2.0, "on the undiscounted sum of an episode's costs.")
    cost_scale: float = setting(
        1.0,
        "divides costs and their limit in learning, to bring them to the size of the rewards.",
        check=_check_scale,
    )
    pid_gains: Sequence[float] = setting(
        (0.1, 0.01, 0.01),
        "the weights in the multiplier of the excess cost, of its sum over rollouts, and of the recent rise "
        "in cost. With only the second, this is the plain Lagrangian method.",
        check=_check_gains,
    )
    pid_smoothing: float = setting(
        0.95,
        "the excess and the rise are those of moving averages, which keep this share at each rollout.",
        check=_check_smoothing,
    )
    pid_delay: int = setting(10, "the rollouts over which the rise is taken.", until="built")
    initial_multiplier: float = setting(0.0, "where the integral term starts.", low=0, until="built")

    carried_over = ("_cost_so_far",)

    def data_needs(self) -> DataNeeds:
        changes: Any = {"env": "rl_lightning/Hazard-v0", "total_steps": 200_000, "info": {"cost": _COST}}
        return dataclasses.replace(super().data_needs(), **changes)

    def build_actor_and_critic(self, spec: Spec, sizes: Sequence[int]) -> None:
        super().build_actor_and_critic(spec, sizes)
        self.cost_critic = self.make_critic(self.policy, sizes)
        self.controller = PIDController(self.pid_delay, self.initial_multiplier)

    def make_updates(self) -> None:
        super().make_updates()
        self._cost_so_far = torch.zeros(self.source.plan.num_envs)

    def prepare_rollout(self, batch: TensorDict) -> TensorDict:
        """Moves the multiplier by the costs of the episodes that have ended."""
        cost = batch["info", "cost"] * batch["valid"]
        totals = returns_so_far(cost, batch["first"], 1.0, self._cost_so_far.to(cost.device))
        self._cost_so_far, has_ended = totals[-1], batch["terminated"] | batch["truncated"]
        total, episodes = self.ranks.sum(torch.stack([totals[has_ended].sum(), has_ended.sum()])).tolist()
        if episodes:
            self.controller.last_error.fill_((total / episodes - self.cost_limit) / self.cost_scale)
            self.step_metrics["train/cost"] = total / episodes
        self.controller.update(self.cost_limit / self.cost_scale, self.pid_gains, self.pid_smoothing)
        self.step_metrics["train/multiplier"] = float(self.controller.output)
        return batch

    def with_targets(self, batch: TensorDict) -> TensorDict:
        """The `advantage` is the Lagrangian's, since standardising its parts apart would reweigh them."""
        value, next_value = self.critic_values(self.cost_critic, batch)
        cost = batch["info", "cost"] * batch["valid"] / self.cost_scale
        cost_advantage, multiplier = self.advantages(batch, cost, value, next_value), self.controller.output
        batch = super().with_targets(batch)
        batch["advantage"] = (batch["advantage"] - multiplier * cost_advantage) / (1 + multiplier)
        return batch.update({"cost_advantage": cost_advantage, "cost_target": cost_advantage + value})

    def losses(self, batch: TensorDict, outputs: Outputs) -> dict[str, Tensor]:  # type: ignore[override]
        seen = self.critic_features(outputs.features, batch["observation"])
        error = self.cost_critic(seen).squeeze(-1) - batch["cost_target"]
        cost_value = self.vf_coef * masked_mean(error.square(), batch["valid"])
        return super().losses(batch, outputs) | {"cost_value": cost_value}


class PIDController(nn.Module):
    """Its integral and its output never fall below 0, and its derivative only resists a rise."""

    output: Tensor
    integral: Tensor
    last_error: Tensor
    """The latest measurement of the cost, less the limit. It stands until the next."""
    smoothed_error: Tensor
    smoothed_costs: Tensor
    """After each of the last `delay` updates, the oldest first."""

    def __init__(self, delay: int, initial: float = 0.0) -> None:
        super().__init__()
        starts = {"output": initial, "integral": initial, "last_error": _UNKNOWN, "smoothed_error": 0.0}
        for name, start in starts.items():
            self.register_buffer(name, torch.tensor(start))
        self.register_buffer("smoothed_costs", torch.zeros(delay))

    def update(self, limit: float, gains: Sequence[float], smoothing: float) -> None:
        if (error := float(self.last_error)) >= _UNKNOWN:
            return
        proportional, integral, derivative = gains
        self.integral.add_(integral * error).clamp_(min=0)
        self.smoothed_error.mul_(smoothing).add_((1 - smoothing) * error)
        cost = smoothing * self.smoothed_costs[-1] + (1 - smoothing) * (error + limit)
        rise = (cost - self.smoothed_costs[0]).clamp(min=0)
        self.smoothed_costs.copy_(torch.cat([self.smoothed_costs[1:], cost[None]]))
        output = proportional * self.smoothed_error + self.integral + derivative * rise
        self.output.copy_(output.clamp(min=0))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in ("smoothed_error", "smoothed_costs"):  # Checkpoints before version 4 have no averages.
            state_dict.setdefault(prefix + name, torch.zeros_like(getattr(self, name)))
        super()._load_from_state_dict(state_dict, prefix, *args)
