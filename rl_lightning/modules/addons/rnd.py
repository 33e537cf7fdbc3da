"""Random network distillation (Burda et al. 2019, arXiv:1810.12894)."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core.declarations import setting
from rl_lightning.nn import (
    RewardNormalizer,
    Spec,
    Tree,
    Whitener,
    generalized_advantages,
    masked_mean,
    mlp,
    orthogonal,
    orthogonal_mlp,
)
from rl_lightning.training.addon import Addon, AddonHost, AdvantageEstimator


class RND(Addon):
    """A bonus for observations on which a predictor fails to copy a frozen random network.

    With PPO and its relatives the bonus has a value head of its own, whose returns run on through the ends of
    episodes. Other modules get it added to the reward: with replay, as it is when the sample is drawn.
    """

    coef: float = setting(
        1.0, "the weight of the bonus, which is divided by the spread of its discounted return.", low=0
    )
    gamma: float = setting(0.99, "the discount of that return.", low=0, high=1)
    warmup_steps: int = setting(
        1000, "the untrained policy first takes this many steps, to whiten observations by.", low=0
    )
    hidden_sizes: tuple[int, ...] = setting(
        (64, 64),
        "the layers of the predictor's MLP, and of the value head. The target has the first one.",
        until="built",
    )
    latent_size: int = setting(32, "of the outputs of the target and the predictor.", until="built")

    def after_settings(self) -> None:
        super().after_settings()
        self.scaler = RewardNormalizer()
        self.end()

    def build(self, spec: Spec, feature_size: int) -> None:
        self._feature_size = feature_size
        self.whitener = Whitener(spec.observations)
        self.target = self._network(self.hidden_sizes[:1]).requires_grad_(False)
        self.predictor = self._network(self.hidden_sizes)

    def attach(self, module: AddonHost) -> None:
        self._is_replayed = module.data_needs().replay is not None
        self._has_critic = isinstance(module, AdvantageEstimator)
        if self._has_critic:
            self.critic = orthogonal_mlp(self._feature_size, self.hidden_sizes, 1, output_gain=0.1)

    def begin(self, module: AddonHost) -> None:
        if not module.reads_rewards:
            raise ValueError(f"{type(module).__name__} reads no rewards, so RND would do nothing.")
        self._module: tuple[AddonHost, ...] = (
            module,
        )  # In a tuple, its weights do not count as this addon's.

    def end(self) -> None:
        self._module = ()

    def is_ready(self, module: AddonHost) -> bool:
        return module.env_steps >= self.warmup_steps or module.source.plan.is_offline

    def novelty(self, observation: Tree, leading: torch.Size) -> Tensor:
        whitened = self.whitener(observation)
        return (self.predictor(whitened) - self.target(whitened)).float().square().mean(-1).view(leading)

    def transform_collection(self, batch: TensorDict) -> TensorDict:
        (module,), valid, never = self._module, batch["valid"], torch.zeros_like(batch["valid"])
        self.whitener.update(batch["next_observation"], valid, module.ranks.sum)
        novelty = self.novelty(batch["next_observation"], batch.shape) * valid
        bonus = self.scaler(novelty, never, valid, self.gamma, module.ranks.sum)
        module.step_metrics["train/bonus"] = float(masked_mean(bonus, valid))
        if isinstance(module, AdvantageEstimator):
            value, next_value = module.rollout_values(self.critic, batch.copy().set("truncated", never))
            advantage = generalized_advantages(
                bonus, value, next_value, never, never, self.gamma, module.gae_lambda
            )
            batch["bonus_target"] = advantage + value
            batch["extra_advantage"] = batch.get("extra_advantage", 0) + self.coef * advantage
        elif not self._is_replayed:
            batch["reward"] = batch["reward"] + self.coef * bonus
        return batch

    def transform_minibatch(self, batch: TensorDict) -> TensorDict:
        if self._is_replayed:
            with torch.no_grad():
                bonus = self.coef * self.scaler.scale(self._novelty_of_successors(batch)) * batch["valid"]
            batch["reward"] = batch["reward"] + bonus
        return batch

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        terms = {"rnd": masked_mean(self._novelty_of_successors(batch), batch["valid"])}
        if self._has_critic:
            error = self.critic(features).squeeze(-1) - batch["bonus_target"]
            terms["bonus_value"] = 0.5 * masked_mean(error.square(), batch["valid"])
        return terms

    def _novelty_of_successors(self, batch: TensorDict) -> Tensor:
        if "next_observation" in batch:
            return self.novelty(batch["next_observation"], batch.shape)
        later = self.novelty(batch["observation"], batch.shape)[1:]  # A sequence.
        return torch.cat([later, torch.zeros_like(later[:1])])

    def _network(self, sizes: Sequence[int]) -> nn.Module:
        reader = self.whitener.reader()
        head = mlp(reader.size, sizes, self.latent_size)
        for layer in head:
            if isinstance(layer, nn.Linear):
                orthogonal(layer)
        return nn.Sequential(reader, head)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_module": ()}
