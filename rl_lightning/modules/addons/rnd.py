"""Random network distillation (Burda et al. 2019, arXiv:1810.12894)."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.settings import BUILT
from rl_lightning.core.spaces import Tree
from rl_lightning.core.specs import Spec
from rl_lightning.modules.ppo.module import PPOModule
from rl_lightning.nn.functional.masked import masked_mean
from rl_lightning.nn.functional.returns import generalized_advantages
from rl_lightning.nn.layers import mlp, orthogonal, relu_mlp
from rl_lightning.nn.normalizers import RewardNormalizer
from rl_lightning.nn.policies.unrolling import rollout_values
from rl_lightning.nn.whitening import Whitener
from rl_lightning.training.addon import Addon

if TYPE_CHECKING:
    from rl_lightning.training.module import RLModule


class RND(Addon):
    """A bonus for observations on which a predictor fails to copy a frozen random network.

    With PPO the bonus has a value head of its own, whose returns run on through the ends of episodes. With
    replay it is added to the reward of each sample, as it is when that is drawn.

    Args:
        coef: the weight of the bonus, which is divided by the spread of its discounted return.
        gamma: the discount of that return.
        warmup_steps: PPO's untrained policy first takes this many steps, to whiten observations by.
        hidden_sizes: the layers of the predictor's MLP, and of the value head. The target has the first one.
        latent_size: of the outputs of the target and the predictor.
    """

    def __init__(
        self,
        *,
        coef: float = 1.0,
        gamma: float = 0.99,
        warmup_steps: Count = 1000,
        hidden_sizes: Sequence[int] = (64, 64),
        latent_size: Count = 32,
    ) -> None:
        super().__init__()
        self.coef = self.changeable("coef", coef, checks.number, 0)
        self.gamma = self.changeable("gamma", gamma, checks.number, 0, 1)
        self.warmup_steps = self.changeable("warmup_steps", warmup_steps, checks.count, 0)
        self.hidden_sizes = self.changeable("hidden_sizes", hidden_sizes, checks.sizes, until=BUILT)
        self.latent_size = self.changeable("latent_size", latent_size, checks.count, until=BUILT)
        self.scaler = RewardNormalizer()
        self.end()

    def build(self, spec: Spec, feature_size: int) -> None:
        self._feature_size = feature_size
        self.whitener = Whitener(spec.observations)
        self.target = self._network(self.hidden_sizes[:1]).requires_grad_(False)
        self.predictor = self._network(self.hidden_sizes)

    def attach(self, module: "RLModule") -> None:
        self._is_replayed = module.data_needs().replay is not None
        if isinstance(module, PPOModule):
            self.critic = mlp(self._feature_size, self.hidden_sizes, 1, output_gain=0.1)
        elif not self._is_replayed:
            raise ValueError(f"{type(module).__name__} reads no rewards, so RND would do nothing.")

    def begin(self, module: "RLModule") -> None:
        self._module: Any = (module,)  # In a tuple, its weights do not count as this addon's.

    def end(self) -> None:
        self._module = ()

    def is_ready(self) -> bool:
        return self._module[0].env_steps >= self.warmup_steps

    def novelty(self, observation: Tree, leading: torch.Size) -> Tensor:
        whitened = self.whitener(observation)
        return (self.predictor(whitened) - self.target(whitened)).float().square().mean(-1).view(leading)

    def transform_collection(self, batch: TensorDict) -> TensorDict:
        (module,), valid, never = self._module, batch["valid"], torch.zeros_like(batch["valid"])
        self.whitener.update(batch["next_observation"], valid, module.ranks.sum)
        novelty = self.novelty(batch["next_observation"], batch.shape) * valid
        bonus = self.scaler(novelty, never, valid, self.gamma, module.ranks.sum)
        module.step_metrics["train/bonus"] = float(masked_mean(bonus, valid))
        if not self._is_replayed:
            value, next_value = rollout_values(
                module.actor, self.critic, batch.copy().set("truncated", never)
            )
            advantage = generalized_advantages(
                bonus, value, next_value, never, never, self.gamma, module.gae_lambda
            )
            batch["bonus_target"] = advantage + value
            batch["extra_advantage"] = batch.get("extra_advantage", 0) + self.coef * advantage
        return batch

    def transform_minibatch(self, batch: TensorDict) -> TensorDict:
        if self._is_replayed:
            with torch.no_grad():
                bonus = self.coef * self.scaler.scale(self._novelty_of_successors(batch)) * batch["valid"]
            batch["reward"] = batch["reward"] + bonus
        return batch

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        terms = {"rnd": masked_mean(self._novelty_of_successors(batch), batch["valid"])}
        if not self._is_replayed:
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
        head = relu_mlp(reader.size, sizes, self.latent_size)
        for layer in head:
            if isinstance(layer, nn.Linear):
                orthogonal(layer)
        return nn.Sequential(reader, head)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_module": ()}
