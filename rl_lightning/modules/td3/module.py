"""Twin delayed DDPG (Fujimoto et al. 2018, arXiv:1802.09477)."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks, recipes
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import DataNeeds, ReplayNeeds
from rl_lightning.core.policy import acting_mode
from rl_lightning.core.schedules import Schedule, ScheduleLike
from rl_lightning.core.settings import BUILT
from rl_lightning.core.specs import Spec
from rl_lightning.nn.critics import Critics
from rl_lightning.nn.layers import target_copy
from rl_lightning.nn.policies.continuous import NoisyActor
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


class TD3Module(RLModule):
    """TD3 for bounded Box actions, nested or not. Noise is measured on the scale of -1 to 1.

    Args:
        learning_rate: a number, "linear:START:END", or a function of the share of the run that remains.
        gamma: the discount.
        batch_size: transitions in a minibatch, per rank.
        n_step: the rewards summed before a target bootstraps.
        n_critics: how many critics there are. A target takes the lowest of their values.
        tau: how far a target update moves the target networks.
        policy_delay: critic updates per update of the actor and the targets.
        target_policy_noise: the deviation of the noise that smooths a target's action.
        target_noise_clip: the limit on that noise.
        exploration_noise: the deviation of the noise on actions taken. A number or a schedule.
        max_grad_norm: the limit on the norm of each network's gradient, or None.
        hidden_sizes: the layers of the actor's and of each critic's MLP. None is (400, 300), or
            (256, 256) on an image.
        encoder: makes a network that reads observations, from their space. Actor and critics get one each.
        normalize_observations: standardise Box observations, other than bytes, by running statistics.
        normalize_rewards: divide rewards by the running spread of the discounted return.
        addons: parts that change the batch or add losses. They get the critics' features.
        optimizer: any torch optimiser, by class or by name.
        optimizer_kwargs: its arguments, other than the learning rate.
        compiled: run the update and the policy as native code. "auto" does so if the run repays it.
    """

    policy: NoisyActor

    def __init__(
        self,
        *,
        learning_rate: ScheduleLike = 1e-3,
        gamma: float = 0.99,
        batch_size: Count = 256,
        n_step: Count = 1,
        n_critics: Count = 2,
        tau: float = 0.005,
        policy_delay: Count = 2,
        target_policy_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        exploration_noise: ScheduleLike = 0.1,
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
        self.policy_delay = self.changeable("policy_delay", policy_delay, checks.count)
        self.target_policy_noise = self.changeable(
            "target_policy_noise", target_policy_noise, checks.number, 0
        )
        self.target_noise_clip = self.changeable("target_noise_clip", target_noise_clip, checks.number, 0)
        self.exploration_noise = self.changeable("exploration_noise", exploration_noise, Schedule)

    def data_needs(self) -> DataNeeds:
        replay = ReplayNeeds(self.batch_size, self.gamma, self.n_step, ratio=self.batch_size)
        return DataNeeds("Pendulum-v1", num_envs=1, rollout_steps=1, total_steps=20_000, replay=replay)

    def build_networks(self, spec: Spec) -> None:
        require_bounded_box(self, spec)
        sizes = self.layer_sizes(spec, usual=(400, 300), on_images=(256, 256))
        self.policy = NoisyActor(spec, self.make_encoder(spec), sizes)
        self.critics = Critics(critics_encoder(self, spec), self.policy.actions.size, sizes, self.n_critics)
        self.target_policy, self.target_critics = target_copy(self.policy), target_copy(self.critics)
        for addon in self.addons:
            addon.build(spec, self.critics.encoder.size)

    def configure_optimizers(self) -> Any:
        critic = [*self.critics.parameters(), *self.addons.parameters()]
        return [
            self.optimization.make(critic),
            self.optimization.make(actor_parameters(self.policy, self.critics)),
        ]

    def schedules(self) -> list[Schedule]:
        return [*super().schedules(), self.exploration_noise]

    def anneal(self) -> None:
        super().anneal()
        self.policy.noise_scale.fill_(self.exploration_noise(self.remaining))

    def make_updates(self) -> None:
        add_updates(self, self.critics, self.critic_losses, self.actor_losses)
        sources = {self.target_critics: self.critics, self.target_policy: self.policy}
        self.replay_loop.add_targets(sources, self.tau)

    def learn(self, batch: TensorDict) -> None:
        critic_update, actor_update = self.active_updates
        critic_update.step()
        if (self.updates + 1) % self.policy_delay == 0:
            actor_update.step()
            self.replay_loop.update_targets()

    def critic_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        """Named scalars for one minibatch, as in `PPOModule.losses`, and a `priority` for each column."""
        with acting_mode(self):
            successor = batch["next_observation"]
            next_action = self.target_policy(self.target_policy.encoder(successor))
            if self.target_policy_noise:
                noise, clip = self.target_policy_noise * torch.randn_like(next_action), self.target_noise_clip
                next_action = (next_action + noise.clamp(-clip, clip)).clamp(-1, 1)
            future = self.target_critics.lowest(self.target_critics.encoder(successor), next_action)
            target = batch["reward"] + batch["discount"] * future
        values = self.critics(features, self.policy.actions.from_tree(batch["action"], batch.shape))
        return critic_terms(values, target, batch["weight"], scale=1.0)

    def actor_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        """The same for the actor. `features` are its own."""
        seen = seen_by_critics(self.policy, self.critics, batch, features)
        return {"actor": -self.critics(seen, self.policy(features), count=1)[0].mean()}
