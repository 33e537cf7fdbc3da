"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347)."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks
from rl_lightning.core.contracts import DataNeeds
from rl_lightning.core.declarations import setting
from rl_lightning.modules.ppo.policy_gradient import PolicyGradientModule
from rl_lightning.nn import approximate_kl, clipped_surrogate, masked_mean
from rl_lightning.training.updates.update import Update


class PPOModule(PolicyGradientModule):
    """PPO for any fixed-shape spaces, with or without memory."""

    clip_range: float = setting(
        0.2, "how far the probability ratio may move from 1. A number or a schedule.", low=0, scheduled=True
    )
    target_kl: float | None = setting(
        None,
        "a rollout's updates stop once the policy has moved 1.5 times this far.",
        check=checks.optional_positive,
    )
    desired_kl: float | None = setting(
        None,
        "before each step, the learning rate falls by a factor of 1.5 if the policy has moved twice this "
        "far, and rises as much if it has moved less than half.",
        check=checks.optional_positive,
    )

    def after_settings(self) -> None:
        super().after_settings()
        self._adapted_rate: float | None = None

    def check_settings(self) -> None:
        super().check_settings()
        if self.desired_kl is not None and not isinstance(self.learning_rate, float):
            raise ValueError(
                "desired_kl sets the learning rate, so learning_rate must be a number to start from."
            )

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        if name == "learning_rate":
            self._adapted_rate = None

    def data_needs(self) -> DataNeeds:
        num_envs, rollout_steps = (64, 32) if self.has_memory else (8, 256)
        return DataNeeds("CartPole-v1", num_envs, rollout_steps, total_steps=100_000)

    def policy_losses(self, batch: TensorDict, log_prob: Tensor, advantage: Tensor) -> dict[str, Tensor]:
        valid = batch["valid"]
        log_ratio = torch.where(valid, log_prob - batch["log_prob"], 0.0)
        ratio = log_ratio.exp()
        return {
            "policy": masked_mean(clipped_surrogate(ratio, advantage, self.clip_range), valid),
            "approx_kl": masked_mean(approximate_kl(log_ratio.detach()), valid),
            "clip_fraction": masked_mean(((ratio.detach() - 1).abs() > self.clip_range).float(), valid),
        }

    @property
    def watches_steps(self) -> bool:
        return self.target_kl is not None or self.desired_kl is not None

    def stops_early(self, terms: Mapping[str, float]) -> bool:
        if self.target_kl is None:
            return False
        return _distance(terms) > 1.5 * self.target_kl

    def before_step(self, update: Update, terms: Mapping[str, float]) -> None:
        """The rule and its limits are those of RSL-RL (Rudin et al. 2022, arXiv:2109.11978)."""
        groups = update.optimizer.param_groups
        if self.desired_kl is None or not (present := float(groups[0]["lr"])):
            return
        rate, distance = self._adapted_rate or present, _distance(terms)
        if distance > 2 * self.desired_kl:
            rate = max(rate / 1.5, min(rate, 1e-5))
        elif distance < self.desired_kl / 2:
            rate = min(rate * 1.5, max(rate, 1e-2))
        for group in groups:
            group["lr"] = rate * (group["lr"] / present)
        self._adapted_rate = rate

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | (
            {"adapted_rate": self._adapted_rate} if self._adapted_rate else {}
        )

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._adapted_rate = state.get("adapted_rate")


def _distance(terms: Mapping[str, float]) -> float:
    """The KL divergence from the policy that acted. Of several policies, the largest."""
    return max((terms[name] for name in terms if name.endswith("approx_kl")), default=0.0)
