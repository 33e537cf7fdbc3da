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
from rl_lightning.nn import Outputs, Spec, masked_mean, masked_standardize, returns_so_far

_COST = "the step's cost, as a number. The third of six values from `step` does as well"


def _check_gains(name: str, gains: Any) -> tuple[float, ...]:
    if not isinstance(gains, list | tuple) or len(gains) != 3:
        raise ValueError(f"{name} must be three numbers, such as [0.1, 0.1, 0.1], not {gains!r}.")
    return tuple(checks.number(f"Each of {name}", gain, 0) for gain in gains)


class ConstrainedPPOModule(PPOModule):
    """Maximises return while the mean cost of an episode stays within a limit.

    The cost is `info["cost"]`, or the third of six values from `step`.
    """

    cost_limit: float = setting(2.0, "on the undiscounted sum of an episode's costs.")
    pid_gains: Sequence[float] = setting(
        (0.1, 0.1, 0.1),
        "the weights in the multiplier of the excess cost, of its sum over rollouts, and of the latest rise "
        "in cost. With only the second, this is the plain Lagrangian method.",
        check=_check_gains,
    )

    carried_over = ("_cost_so_far",)

    def after_settings(self) -> None:
        super().after_settings()
        self.controller = PIDController()

    def data_needs(self) -> DataNeeds:
        changes: Any = {"env": "rl_lightning/Hazard-v0", "total_steps": 200_000, "info": {"cost": _COST}}
        return dataclasses.replace(super().data_needs(), **changes)

    def build_actor_and_critic(self, spec: Spec, sizes: Sequence[int]) -> None:
        super().build_actor_and_critic(spec, sizes)
        self.cost_critic = self.make_critic(self.policy, sizes)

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
            self.controller.update(total / episodes - self.cost_limit, self.pid_gains)
            self.step_metrics["train/cost"] = total / episodes
        self.step_metrics["train/multiplier"] = float(self.controller.output)
        return batch

    def with_targets(self, batch: TensorDict) -> TensorDict:
        value, next_value = self.critic_values(self.cost_critic, batch)
        advantage = self.advantages(batch, batch["info", "cost"] * batch["valid"], value, next_value)
        return (
            super()
            .with_targets(batch)
            .update({"cost_advantage": advantage, "cost_target": advantage + value})
        )

    def losses(self, batch: TensorDict, outputs: Outputs) -> dict[str, Tensor]:  # type: ignore[override]
        terms, valid, multiplier = super().losses(batch, outputs), batch["valid"], self.controller.output
        saving = -batch["cost_advantage"]
        if self.normalize_advantage:
            saving = masked_standardize(saving, valid)
        for_cost = self.policy_losses(batch, outputs.log_prob, saving)["policy"]
        seen = self.critic_features(outputs.features, batch["observation"])
        error = self.cost_critic(seen).squeeze(-1) - batch["cost_target"]
        return terms | {
            "policy": (terms["policy"] + multiplier * for_cost) / (1 + multiplier),
            "cost_value": self.vf_coef * masked_mean(error.square(), valid),
        }


class PIDController(nn.Module):
    """Its integral and its output never fall below 0, and its derivative only resists a rise."""

    output: Tensor
    integral: Tensor
    last_error: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, start in {"output": 0.0, "integral": 0.0, "last_error": torch.finfo().max / 2}.items():
            self.register_buffer(name, torch.tensor(start))

    def update(self, error: float, gains: Sequence[float]) -> None:
        proportional, integral, derivative = gains
        self.integral.add_(integral * error).clamp_(min=0)
        rise = max(error - float(self.last_error), 0)
        self.output.copy_((self.integral + proportional * error + derivative * rise).clamp(min=0))
        self.last_error.fill_(error)
