"""Soft actor-critic (Haarnoja et al. 2018, arXiv:1812.05905)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core import checks, recipes
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import DataNeeds, ReplayNeeds
from rl_lightning.core.policy import acting_mode
from rl_lightning.core.schedules import ScheduleLike
from rl_lightning.core.settings import BUILT
from rl_lightning.core.specs import Spec
from rl_lightning.nn.critics import Critics
from rl_lightning.nn.layers import target_copy
from rl_lightning.nn.policies.continuous import SquashedActor, with_latent
from rl_lightning.training.actor_critic_module import (
    actor_parameters,
    add_updates,
    critic_terms,
    critics_encoder,
    seen_by_critics,
)
from rl_lightning.training.addon import Addon
from rl_lightning.training.module import RLModule
from rl_lightning.training.requirements import require_bounded_box
from rl_lightning.training.saved_encoder import EncoderLike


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
    latent_size = 0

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
        self.batch_size = self.changeable("batch_size", batch_size, checks.count)
        self.n_step = self.changeable("n_step", n_step, checks.count)
        self.n_critics = self.changeable("n_critics", n_critics, checks.count, until=BUILT)
        self.tau = self.changeable("tau", tau, checks.number, 0, 1)
        self.target_update_interval = self.changeable(
            "target_update_interval", target_update_interval, checks.count
        )
        self.ent_coef = self.changeable("ent_coef", ent_coef, _first_temperature)
        self.tunes_temperature = _is_tuned(ent_coef)
        self.target_entropy = self.changeable("target_entropy", target_entropy, checks.number_or_auto)
        self.reward_scale = self.changeable("reward_scale", reward_scale, checks.number)

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        if name == "ent_coef":
            self._restart_temperature(_is_tuned(value))

    def _restart_temperature(self, is_tuned: bool) -> None:
        if self.spec is None:
            self.tunes_temperature = is_tuned
        elif is_tuned != self.tunes_temperature:  # Only a tuned one is among the weights.
            kind, mend = ("fixed", "a number") if is_tuned else ("tuned", "a new start such as 'auto_0.1'")
            raise AttributeError(
                f"{type(self).__name__} was built with a {kind} temperature, and keeps that kind. Assign "
                f"ent_coef {mend}, or pass ent_coef=... to the constructor."
            )
        elif is_tuned:
            self.log_temperature.detach().fill_(math.log(self.ent_coef))

    def data_needs(self) -> DataNeeds:
        return DataNeeds("Pendulum-v1", 1, rollout_steps=1, total_steps=20_000, replay=self.replay_needs())

    def replay_needs(self) -> ReplayNeeds:
        return ReplayNeeds(self.batch_size, self.gamma, self.n_step, ratio=self.batch_size)

    def build_actor_and_critics(self, spec: Spec) -> None:
        require_bounded_box(self, spec)
        sizes = self.layer_sizes(spec, usual=(256, 256), on_images=(256, 256))
        self.policy = self.make_actor(spec, sizes)
        inputs = self.latent_size + self.policy.actions.size
        self.critics = Critics(critics_encoder(self, spec), inputs, sizes, self.n_critics)
        self.build_beside_critics(spec, sizes)

    def make_actor(self, spec: Spec, sizes: Sequence[int]) -> SquashedActor:
        return SquashedActor(spec, self.make_encoder(spec), sizes)

    def build_beside_critics(self, spec: Spec, sizes: Sequence[int]) -> None:
        """A variant's further networks. All but the policy's are trained with the critics."""

    def make_targets(self) -> dict[nn.Module, nn.Module]:
        """Each target network, with the one that it follows."""
        self.target_critics = target_copy(self.critics)
        return {self.target_critics: self.critics}

    def build_networks(self, spec: Spec) -> None:
        self.build_actor_and_critics(spec)
        self._targets = self.make_targets()
        if self.tunes_temperature:
            self.log_temperature = torch.nn.Parameter(torch.tensor(math.log(self.ent_coef)))
        for addon in self.addons:
            addon.build(spec, self.critics.encoder.size)

    def actor_parameters(self) -> list[Tensor]:
        return actor_parameters(self.policy, self.critics)

    def configure_optimizers(self) -> Any:
        actor = [*self.actor_parameters(), *([self.log_temperature] if self.tunes_temperature else [])]
        others = {*actor, *(weight for target in self._targets for weight in target.parameters())}
        critic = [weight for weight in self.parameters() if weight not in others]
        return [self.optimization.make(critic), self.optimization.make(actor)]

    def make_updates(self) -> None:
        add_updates(self, self.critics, self.critic_losses, self.actor_losses, self.actor_parameters())
        self.replay_loop.add_targets(self._targets, self.tau)

    def learn(self, batch: TensorDict) -> None:
        for update in self.active_updates:
            update.step()
        if self.updates % self.target_update_interval == 0:
            self.replay_loop.update_targets()

    def temperature(self) -> Tensor | float:
        return self.log_temperature.detach().exp() if self.tunes_temperature else self.ent_coef

    def latent(self, batch: TensorDict) -> Tensor | None:
        """What actor and critics read beside the observation, such as a skill: `latent_size` numbers."""
        return None

    def rewards(self, batch: TensorDict) -> Tensor:
        return self.reward_scale * batch["reward"]

    def next_value(self, batch: TensorDict, latent: Tensor | None) -> Tensor:
        actor, critics = self.policy, self.target_critics
        own, seen = (
            with_latent(each.encoder(batch["next_observation"]), latent) for each in (actor, critics)
        )
        return soft_value(actor, own, critics, seen, self.temperature())[0]

    def critic_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        """Named scalars for one minibatch, as in `PPOModule.losses`, and a `priority` for each column."""
        latent = self.latent(batch)
        with acting_mode(self):
            target = self.rewards(batch) + batch["discount"] * self.next_value(batch, latent)
        action = self.policy.actions.from_tree(batch["action"], batch.shape)
        values = self.critics(with_latent(features, latent), action)
        return critic_terms(values, target, batch["weight"], scale=0.5)

    def actor_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        """The same for the actor and the temperature. `features` are the actor's."""
        with torch.no_grad():
            latent = self.latent(batch)
        own = with_latent(features, latent)
        seen = with_latent(seen_by_critics(self.policy, self.critics, batch, features), latent)
        value, log_prob = soft_value(self.policy, own, self.critics, seen, self.temperature())
        entropy = -log_prob.detach().mean()
        return {"actor": -value.mean(), **self.temperature_terms(entropy, -self.policy.actions.size)}

    def temperature_terms(self, entropy: Tensor, default_target: Tensor | float) -> dict[str, Tensor]:
        terms = {"train/entropy": entropy}
        if self.tunes_temperature:
            wanted = default_target if self.target_entropy is None else self.target_entropy
            terms["temperature"] = self.log_temperature * (entropy - wanted)
            terms["train/temperature"] = self.log_temperature.detach().exp()
        return terms


def soft_value(
    actor: SquashedActor, own: Tensor, critics: Critics, seen: Tensor, temperature: Tensor | float
) -> tuple[Tensor, Tensor]:
    """An estimate from one draw, and that draw's log-probability. `own` and `seen` are features."""
    action, log_prob = actor.sample(own)
    return critics.lowest(seen, action) - temperature * log_prob, log_prob


def _is_tuned(ent_coef: float | str) -> bool:
    return isinstance(ent_coef, str) and (ent_coef == "auto" or ent_coef.startswith("auto_"))


def _first_temperature(name: str, value: Any) -> float:
    if not _is_tuned(value):
        return checks.number(f"{name}, if not 'auto' or such as 'auto_0.1',", value, 0)
    start = 1.0 if value == "auto" else value.removeprefix("auto_")
    return checks.number(f"The number after 'auto_' in {name}", start, 1e-30)
