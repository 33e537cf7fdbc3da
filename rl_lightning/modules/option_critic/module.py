"""The advantage option-critic, with a deliberation cost (Harb et al. 2018, arXiv:1709.04571)."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import DataNeeds
from rl_lightning.core.schedules import ScheduleLike
from rl_lightning.core.settings import BUILT
from rl_lightning.core.specs import Spec
from rl_lightning.modules.option_critic.policy import OptionActor
from rl_lightning.modules.ppo.module import PPOModule
from rl_lightning.nn.functional.masked import masked_mean
from rl_lightning.nn.functional.values import value_of
from rl_lightning.nn.layers import mlp
from rl_lightning.nn.policies.encoding import Informant
from rl_lightning.nn.policies.unrolling import Outputs, rollout_values, unroll


class OptionCriticModule(PPOModule):
    """Learns several options, when each ends, and which comes next. It takes PPO's arguments too.

    One epoch on the whole rollout is A2OC. With more, the options' actions are clipped as in PPO.

    Args:
        n_options: how many there are.
        deliberation_cost: is paid, in learning only, each time that an option ends before the episode does.
        ent_coef: the weight of the entropy bonus, of the actions and of the choice of option alike.
    """

    policy: OptionActor

    def __init__(
        self,
        *,
        n_options: Count = 4,
        deliberation_cost: float = 0.01,
        learning_rate: ScheduleLike = 2e-3,
        n_epochs: Count = 1,
        batch_size: Count | None = None,
        ent_coef: float = 0.01,
        normalize_advantage: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate,
            n_epochs=n_epochs,
            batch_size=batch_size,
            ent_coef=ent_coef,
            normalize_advantage=normalize_advantage,
            **settings,
        )
        self.n_options = self.changeable("n_options", n_options, checks.count, 2, until=BUILT)
        self.deliberation_cost = self.changeable("deliberation_cost", deliberation_cost, checks.number, 0)

    def data_needs(self) -> DataNeeds:
        return DataNeeds("rl_lightning/FourRooms-v0", num_envs=16, rollout_steps=16, total_steps=300_000)

    def build_actor_and_critic(self, spec: Spec, sizes: Sequence[int], informants: list[Informant]) -> None:
        encoder = self.make_encoder(spec)
        self.policy = OptionActor(spec, encoder, sizes, self.memory_size, informants, self.n_options)
        self.critic = mlp(self.policy.feature_size, sizes, self.n_options, output_gain=0.1)

    def values(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        """Q(s, o), and what the option that acted is worth on arrival in the next state."""
        now, then = rollout_values(self.policy, self._values_and_arrivals, batch)
        value, expected = value_of(now[..., 0], batch["option"]), value_of(then[..., 1], batch["option"])
        # Where the rollout goes on, what did happen replaces the expectation, so that GAE telescopes.
        is_cut = batch["truncated"].clone()
        is_cut[-1] = True
        realised = (value - self.deliberation_cost * batch["has_ended"]).roll(-1, 0)
        valid = batch["valid"]
        choices = ((batch["has_ended"] | batch["first"]) & valid).sum().clamp(min=1)
        self.step_metrics["train/option_length"] = float(valid.sum() / choices)
        return value, torch.where(is_cut, expected, realised)

    def _values_and_arrivals(self, features: Tensor) -> Tensor:
        values, (choice, ending) = self.critic(features).float(), self.policy.manage(features)
        afresh = (choice.exp() * values).sum(-1, keepdim=True) - self.deliberation_cost
        return torch.stack([values, values + ending.sigmoid() * (afresh - values)], -1)

    def outputs(self, batch: TensorDict) -> Outputs:
        features, _ = unroll(self.policy, batch)
        distribution = self.policy.option_distribution(features, batch["option"], batch["action_mask"])
        value = value_of(self.critic(features), batch["option"])
        return Outputs(features, distribution, distribution.log_prob(batch["action"]), value)

    def losses(self, batch: TensorDict, outputs: Outputs) -> dict[str, Tensor]:
        values, valid = self.critic(outputs.features).detach().float(), batch["valid"]
        (choice, ending), previous = self.policy.manage(outputs.features), batch["previous_option"]
        afresh = (choice.exp() * values).sum(-1)
        # Against the best option. Against the mean, the noise in the choice would be a hidden cost of ending.
        loss_by_ending = value_of(values, previous) - values.amax(-1) + self.deliberation_cost
        return super().losses(batch, outputs) | {
            "choice": masked_mean(self.ent_coef * (choice.exp() * choice).sum(-1) - afresh, valid),
            "ending": masked_mean(
                value_of(ending, previous).sigmoid() * loss_by_ending, valid & ~batch["first"]
            ),
        }
