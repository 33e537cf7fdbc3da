"""PPO under a limit on cost, with a PID-controlled multiplier (Stooke et al. 2020, arXiv:2007.03964)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core import checks
from rl_lightning.core.contracts import DataNeeds
from rl_lightning.core.specs import Spec
from rl_lightning.modules.ppo.module import PPOModule
from rl_lightning.nn.functional.masked import masked_mean, masked_standardize
from rl_lightning.nn.functional.returns import returns_so_far
from rl_lightning.nn.layers import mlp
from rl_lightning.nn.policies.encoding import Informant
from rl_lightning.nn.policies.unrolling import Outputs, rollout_values

_COST = "the step's cost, as a number. The third of six values from `step` does as well"


class ConstrainedPPOModule(PPOModule):
    """Maximises return while the mean cost of an episode stays within a limit. It takes PPO's arguments too.

    The cost is `info["cost"]`, or the third of six values from `step`.

    Args:
        cost_limit: on the undiscounted sum of an episode's costs.
        pid_gains: the weights in the multiplier of the excess cost, of its sum over rollouts, and of the
            latest rise in cost. With only the second, this is the plain Lagrangian method.
    """

    def __init__(
        self, *, cost_limit: float = 2.0, pid_gains: Sequence[float] = (0.1, 0.1, 0.1), **settings: Any
    ) -> None:
        super().__init__(**settings)
        self.cost_limit = self.changeable("cost_limit", cost_limit, checks.number)
        self.pid_gains = self.changeable("pid_gains", pid_gains, _check_gains)
        self.controller = PIDController(self.pid_gains)

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        if name == "pid_gains":
            self.controller.gains = self.pid_gains

    def data_needs(self) -> DataNeeds:
        usual = super().data_needs()
        return dataclasses.replace(
            usual, env="rl_lightning/Hazard-v0", total_steps=200_000, info={"cost": _COST}
        )

    def build_actor_and_critic(self, spec: Spec, sizes: Sequence[int], informants: list[Informant]) -> None:
        super().build_actor_and_critic(spec, sizes, informants)
        self.cost_critic = mlp(self.actor.feature_size, sizes, 1, output_gain=1.0)

    def make_updates(self) -> None:
        super().make_updates()
        self._cost_so_far = torch.zeros(self.source.plan.num_envs)

    def with_targets(self, batch: TensorDict) -> TensorDict:
        value, next_value = rollout_values(self.actor, self.cost_critic, batch)
        batch = super().with_targets(batch)
        cost = batch["info", "cost"] * batch["valid"]
        batch["cost_advantage"] = advantage = self.advantages(batch, cost, value, next_value)
        batch["cost_target"] = advantage + value

        totals = returns_so_far(cost, batch["first"], 1.0, self._cost_so_far.to(cost.device))
        self._cost_so_far, has_ended = totals[-1], batch["terminated"] | batch["truncated"]
        total, episodes = self.ranks.sum(torch.stack([totals[has_ended].sum(), has_ended.sum()])).tolist()
        if episodes:
            self.controller.update(total / episodes - self.cost_limit)
            self.step_metrics["train/cost"] = total / episodes
        self.step_metrics["train/multiplier"] = float(self.controller.output)
        return batch

    def losses(self, batch: TensorDict, outputs: Outputs) -> dict[str, Tensor]:
        terms, valid, multiplier = super().losses(batch, outputs), batch["valid"], self.controller.output
        saving = -batch["cost_advantage"]
        if self.normalize_advantage:
            saving = masked_standardize(saving, valid)
        for_cost = self.policy_losses(batch, outputs.log_prob, saving)["policy"]
        error = self.cost_critic(outputs.features).squeeze(-1) - batch["cost_target"]
        return terms | {
            "policy": (terms["policy"] + multiplier * for_cost) / (1 + multiplier),
            "cost_value": self.vf_coef * masked_mean(error.square(), valid),
        }


def _check_gains(name: str, gains: Any) -> tuple[float, ...]:
    if not isinstance(gains, list | tuple) or len(gains) != 3:
        raise ValueError(f"{name} must be three numbers, such as [0.1, 0.1, 0.1], not {gains!r}.")
    return tuple(checks.number(f"Each of {name}", gain, 0) for gain in gains)


class PIDController(nn.Module):
    """Its integral and its output never fall below 0, and its derivative only resists a rise."""

    output: Tensor
    integral: Tensor
    last_error: Tensor

    def __init__(self, gains: Sequence[float]) -> None:
        super().__init__()
        self.gains = gains
        for name, start in {"output": 0.0, "integral": 0.0, "last_error": torch.finfo().max / 2}.items():
            self.register_buffer(name, torch.tensor(start))

    def update(self, error: float) -> None:
        proportional, integral, derivative = self.gains
        self.integral.add_(integral * error).clamp_(min=0)
        rise = max(error - float(self.last_error), 0)
        self.output.copy_((self.integral + proportional * error + derivative * rise).clamp(min=0))
        self.last_error.fill_(error)
