"""SAC with exact expectations over discrete actions (Christodoulou 2019, arXiv:1910.07207)."""

import dataclasses
import functools
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import DataNeeds
from rl_lightning.core.policy import acting_mode
from rl_lightning.core.schedules import ScheduleLike
from rl_lightning.core.specs import Spec
from rl_lightning.modules.sac.module import SACModule
from rl_lightning.nn.critics import DiscreteCritics
from rl_lightning.nn.functional.distributions import Categorical
from rl_lightning.nn.functional.values import value_of
from rl_lightning.nn.policies.actor import Actor
from rl_lightning.training.actor_critic_module import critic_terms, critics_encoder, seen_by_critics
from rl_lightning.training.requirements import require_discrete

# The paper's 0.98 leaves a policy all but uniform.
_DEFAULT_SHARE_OF_ENTROPY = 0.5


class DiscreteSACModule(SACModule):
    """SAC for a Discrete action space, with action masks if the env gives them. It takes SAC's arguments.

    `hidden_sizes=None` is (64, 64), and `target_entropy="auto"` half that of a uniform choice among the
    allowed actions.
    """

    policy: Any
    critics: Any

    def __init__(
        self,
        *,
        learning_rate: ScheduleLike = 1e-3,
        batch_size: Count = 64,
        n_step: Count = 3,
        tau: float = 0.02,
        ent_coef: float | str = "auto_0.1",
        **settings: Any,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate,
            batch_size=batch_size,
            n_step=n_step,
            tau=tau,
            ent_coef=ent_coef,
            **settings,
        )

    def data_needs(self) -> DataNeeds:
        replay = dataclasses.replace(self.replay_needs(), ratio=self.batch_size / 2, warmup_steps=1000)
        return DataNeeds("CartPole-v1", num_envs=1, rollout_steps=4, total_steps=60_000, replay=replay)

    def build_actor_and_critics(self, spec: Spec) -> None:
        require_discrete(self, spec)
        sizes = self.layer_sizes(spec, usual=(64, 64), on_images=(64, 64))
        self.policy = Actor(spec, self.make_encoder(spec), sizes, memory_size=0)
        self.critics = DiscreteCritics(critics_encoder(self, spec), spec.masks.size, sizes, self.n_critics)

    def critic_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        with acting_mode(self):
            successor = batch["next_observation"]
            values = self.target_critics(self.target_critics.encoder(successor))
            future, _ = self._soft_value(self.policy.encoder(successor), batch["next_action_mask"], values)
            target = self.reward_scale * batch["reward"] + batch["discount"] * future
        taken = [value_of(values, batch["action"]) for values in self.critics(features)]
        return critic_terms(taken, target, batch["weight"], scale=0.5)

    def actor_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            values = self.critics(seen_by_critics(self.policy, self.critics, batch, features))
        value, entropy = self._soft_value(features, batch["action_mask"], values)
        usual = _DEFAULT_SHARE_OF_ENTROPY * batch["action_mask"].float().sum(-1).log().mean()
        return {"actor": -value.mean(), **self.temperature_terms(entropy.detach().mean(), usual)}

    def _soft_value(self, features: Tensor, allowed: Tensor, values: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The policy's expectation of the lowest critic plus its weighted entropy; and that entropy."""
        choice = Categorical(self.policy.mlp(features).float().unsqueeze(-2), allowed.unsqueeze(-2))
        expected = (choice.log_probs.squeeze(-2).exp() * functools.reduce(torch.minimum, values)).sum(-1)
        return expected + self.temperature() * (entropy := choice.entropy()), entropy
