"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347)."""

from collections.abc import Mapping

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks
from rl_lightning.core.contracts import DataNeeds
from rl_lightning.core.declarations import setting
from rl_lightning.modules.ppo.policy_gradient import PolicyGradientModule
from rl_lightning.nn import approximate_kl, clipped_surrogate, masked_mean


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
        return self.target_kl is not None

    def stops_early(self, terms: Mapping[str, float]) -> bool:
        if self.target_kl is None:
            return False
        return any(terms[name] > 1.5 * self.target_kl for name in terms if name.endswith("approx_kl"))
