"""Synchronous advantage actor-critic (Mnih et al. 2016, arXiv:1602.01783)."""

from collections.abc import Sequence
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import recipes
from rl_lightning.core.contracts import DataNeeds
from rl_lightning.core.schedules import ScheduleLike
from rl_lightning.modules.ppo.module import PPOModule
from rl_lightning.nn.functional.masked import masked_mean
from rl_lightning.training.addon import Addon
from rl_lightning.training.saved_encoder import EncoderLike


class A2CModule(PPOModule):
    """A2C: one plain policy-gradient step on each whole rollout. The arguments are as in `PPOModule`."""

    def __init__(
        self,
        *,
        learning_rate: ScheduleLike = 7e-4,
        gamma: float = 0.99,
        gae_lambda: float = 1.0,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float | None = 0.5,
        normalize_advantage: bool = False,
        hidden_sizes: Sequence[int] | None = None,
        encoder: EncoderLike | None = None,
        recurrent: bool | int = False,
        reads_reward: bool | None = None,
        normalize_observations: bool = False,
        normalize_rewards: bool = False,
        addons: Sequence[Addon] = (),
        optimizer: recipes.FactoryLike = "RMSprop",
        optimizer_kwargs: dict[str, Any] | None = None,
        compiled: bool | str = "auto",
    ) -> None:
        super().__init__(
            learning_rate=learning_rate,
            gamma=gamma,
            gae_lambda=gae_lambda,
            n_epochs=1,
            batch_size=None,
            ent_coef=ent_coef,
            vf_coef=vf_coef,
            max_grad_norm=max_grad_norm,
            normalize_advantage=normalize_advantage,
            hidden_sizes=hidden_sizes,
            encoder=encoder,
            recurrent=recurrent,
            reads_reward=reads_reward,
            normalize_observations=normalize_observations,
            normalize_rewards=normalize_rewards,
            addons=addons,
            optimizer=optimizer,
            optimizer_kwargs=optimizer_kwargs,
            compiled=compiled,
        )

    def data_needs(self) -> DataNeeds:
        # Gradients reach back only to the start of a rollout, so memory needs longer ones.
        return DataNeeds("CartPole-v1", 8, 16 if self.has_memory else 5, total_steps=200_000)

    def policy_losses(self, batch: TensorDict, log_prob: Tensor, advantage: Tensor) -> dict[str, Tensor]:
        if self._source is not None and self._source.plan.is_async:
            # Older weights acted. A truncated importance weight makes up for that (Espeholt et al. 2018).
            advantage = advantage * (log_prob.detach() - batch["log_prob"]).clamp(max=0).exp()
        return {"policy": masked_mean(-log_prob * advantage, batch["valid"])}
