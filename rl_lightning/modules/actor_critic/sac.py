"""Soft actor-critic (Haarnoja et al. 2018, arXiv:1812.05905)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks, recipes
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import DataNeeds, ReplayNeeds
from rl_lightning.core.policy import acting_mode
from rl_lightning.core.schedules import ScheduleLike
from rl_lightning.core.specs import Spec
from rl_lightning.modules.actor_critic.shared import (
    actor_parameters,
    add_updates,
    critic_terms,
    critics_encoder,
    seen_by_critics,
)
from rl_lightning.modules.addons.base import Addon
from rl_lightning.modules.base import RLModule
from rl_lightning.modules.requirements import require_bounded_box
from rl_lightning.modules.saved_encoder import EncoderLike
from rl_lightning.networks.values import Critics
from rl_lightning.policies.continuous import SquashedActor
from rl_lightning.updates.targets import target_copy


class SACModule(RLModule):
    """SAC for bounded Box actions, nested or not.

    Args:
        learning_rate: a number, "linear:START:END", or a function of the share of the run that remains.
        gamma: the discount.
        batch_size: transitions in a minibatch, per rank.
        n_step: the rewards summed before a target bootstraps.
        n_critics: how many critics there are. A target takes the lowest of their values.
        tau: how far a target update moves the target networks.
        target_update_interval: updates between target updates.
        ent_coef: the temperature, which weighs entropy against reward. "auto" tunes it, from 1, and
            "auto_0.1" from 0.1.
        target_entropy: what tuning aims at. "auto" is minus the number of action dimensions.
        reward_scale: multiplies rewards, for learning only.
        max_grad_norm: the limit on the norm of each network's gradient, or None.
        hidden_sizes: the layers of the actor's and of each critic's MLP. None is (256, 256).
        encoder: makes a network that reads observations, from their space. Actor and critics get one each.
        normalize_observations: standardise Box observations, other than bytes, by running statistics.
        normalize_rewards: divide rewards by the running spread of the discounted return.
        addons: parts that change the batch or add losses. They get the critics' features.
        optimizer: any torch optimiser, by class or by name.
        optimizer_kwargs: its arguments, other than the learning rate.
        compiled: run the update and the policy as native code. "auto" does so if the run repays it.
    """

    policy: SquashedActor

    def __init__(
        self,
        *,
        learning_rate: ScheduleLike = 3e-4,
        gamma: float = 0.99,
        batch_size: Count = 256,
        n_step: Count = 1,
        n_critics: Count = 2,
        tau: float = 0.005,
        target_update_interval: Count = 1,
        ent_coef: float | str = "auto",
        target_entropy: float | str = "auto",
        reward_scale: float = 1.0,
        max_grad_norm: float | None = None,
        hidden_sizes: Sequence[int] | None = None,
        encoder: EncoderLike | None = None,
        normalize_observations: bool = False,
        normalize_rewards: bool = False,
        addons: Sequence[Addon] = (),
        optimizer: recipes.FactoryLike = "Adam",
        optimizer_kwargs: dict[str, Any] | None = None,
        compiled: bool | str = "auto",
    ) -> None:
        super().__init__(
            learning_rate=learning_rate,
            gamma=gamma,
            max_grad_norm=max_grad_norm,
            hidden_sizes=hidden_sizes,
            encoder=encoder,
            normalize_observations=normalize_observations,
            normalize_rewards=normalize_rewards,
            addons=addons,
            optimizer=optimizer,
            optimizer_kwargs=optimizer_kwargs,
            compiled=compiled,
        )
        self.batch_size = checks.count("batch_size", batch_size)
        self.n_step = checks.count("n_step", n_step)
        self.n_critics = checks.count("n_critics", n_critics)
        self.tau = checks.number("tau", tau, 0, 1)
        self.target_update_interval = checks.count("target_update_interval", target_update_interval)
        self.tunes_temperature, self.ent_coef = _read_ent_coef(ent_coef)
        is_auto = target_entropy == "auto"
        self.target_entropy = (
            None if is_auto else checks.number("target_entropy, if not 'auto',", target_entropy)
        )
        self.reward_scale = checks.number("reward_scale", reward_scale)

    def data_needs(self) -> DataNeeds:
        return DataNeeds("Pendulum-v1", 1, rollout_steps=1, total_steps=20_000, replay=self.replay_needs())

    def replay_needs(self) -> ReplayNeeds:
        return ReplayNeeds(self.batch_size, self.gamma, self.n_step, ratio=self.batch_size)

    def build_actor_and_critics(self, spec: Spec) -> None:
        require_bounded_box(self, spec)
        sizes = self.layer_sizes(spec, usual=(256, 256), on_images=(256, 256))
        self.policy = SquashedActor(spec, self.make_encoder(spec), sizes)
        self.critics = Critics(critics_encoder(self, spec), self.policy.actions.size, sizes, self.n_critics)

    def build_networks(self, spec: Spec) -> None:
        self.build_actor_and_critics(spec)
        self.target_critics = target_copy(self.critics)
        if self.tunes_temperature:
            self.log_temperature = torch.nn.Parameter(torch.tensor(math.log(self.ent_coef)))
        for addon in self.addons:
            addon.build(spec, self.critics.encoder.size)

    def configure_optimizers(self) -> Any:
        critic = [*self.critics.parameters(), *self.addons.parameters()]
        actor = [
            *actor_parameters(self.policy, self.critics),
            *([self.log_temperature] if self.tunes_temperature else []),
        ]
        return [self.optimization.make(critic), self.optimization.make(actor)]

    def make_updates(self) -> None:
        add_updates(self, self.critics, self.critic_losses, self.actor_losses)
        self.replay_loop.add_targets({self.target_critics: self.critics}, self.tau)

    def learn(self, batch: TensorDict) -> None:
        for update in self.active_updates:
            update.step()
        if self.updates % self.target_update_interval == 0:
            self.replay_loop.update_targets()

    def temperature(self) -> Tensor | float:
        return self.log_temperature.detach().exp() if self.tunes_temperature else self.ent_coef

    def critic_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        """Named scalars for one minibatch, as in `PPOModule.losses`, and a `priority` for each column."""
        with acting_mode(self):
            successor = batch["next_observation"]
            next_action, log_prob = self.policy.sample(self.policy.encoder(successor))
            future = self.target_critics.lowest(self.target_critics.encoder(successor), next_action)
            soft_future = future - self.temperature() * log_prob
            target = self.reward_scale * batch["reward"] + batch["discount"] * soft_future
        values = self.critics(features, self.policy.actions.from_tree(batch["action"], batch.shape))
        return critic_terms(values, target, batch["weight"], scale=0.5)

    def actor_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        """The same for the actor and the temperature. `features` are the actor's."""
        action, log_prob = self.policy.sample(features)
        seen = seen_by_critics(self.policy, self.critics, batch, features)
        return {
            "actor": (self.temperature() * log_prob - self.critics.lowest(seen, action)).mean(),
            **self.temperature_terms(-log_prob.detach().mean(), usual_target=-action.shape[-1]),
        }

    def temperature_terms(self, entropy: Tensor, usual_target: Tensor | float) -> dict[str, Tensor]:
        terms = {"train/entropy": entropy}
        if self.tunes_temperature:
            wanted = usual_target if self.target_entropy is None else self.target_entropy
            terms["temperature"] = self.log_temperature * (entropy - wanted)
            terms["train/temperature"] = self.log_temperature.detach().exp()
        return terms


def _read_ent_coef(setting: float | str) -> tuple[bool, float]:
    """Whether the temperature is tuned, and its first value."""
    if not (isinstance(setting, str) and (setting == "auto" or setting.startswith("auto_"))):
        return False, checks.number("ent_coef, if not 'auto' or such as 'auto_0.1',", setting, 0)
    start = 1.0 if setting == "auto" else setting.removeprefix("auto_")
    return True, checks.number("The number after 'auto_' in ent_coef", start, 1e-30)
