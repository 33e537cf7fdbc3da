"""Preconditioned Q-networks (Achiam et al. 2019, arXiv:1903.08894)."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import DataNeeds, ReplayNeeds
from rl_lightning.core.devices import to_float64
from rl_lightning.core.policy import acting_mode
from rl_lightning.core.schedules import Schedule, ScheduleLike
from rl_lightning.core.specs import Spec
from rl_lightning.modules.preqn.networks import ACTIVATIONS, TangentCritic
from rl_lightning.nn.functional.losses import cosine
from rl_lightning.nn.policies.continuous import NoisyActor
from rl_lightning.training.actor_critic_module import critic_terms, critics_encoder, seen_by_critics
from rl_lightning.training.module import RLModule
from rl_lightning.training.requirements import require_bounded_box
from rl_lightning.training.updates.optimizers import views_like
from rl_lightning.training.updates.terms import require_finite

_MOST_BACKTRACKS = 12
_BACKTRACK = 0.6


class PreQNModule(RLModule):
    """DDPG with no target network: the critic's step moves each sample's value by its own TD error.

    That step has no optimiser and is never compiled. Each rank finds its own, and all take the mean. It takes
    every argument of `RLModule` too. `hidden_sizes=None` is (64, 64).

    Args:
        learning_rate: the actor's. A number, "linear:START:END", or a function of the share that remains.
        batch_size: transitions in a minibatch, per rank. A step costs its cube.
        critic: its activation, "sine" or "relu"; or "linear" for no hidden layers.
        step_size: the share of each TD error that the critic's step is to remove.
        min_cosine: the step shrinks until the change in values has this cosine with the TD errors, or this
            share of the best one that the critic's gradients allow.
        damping: is added to the Gram matrix's diagonal, as a share of that diagonal's mean.
        preconditioned: otherwise the critic takes plain steps along the mean TD gradient, and may diverge.
        exploration_noise: the deviation of the noise on actions taken. A number or a schedule.
    """

    policy: NoisyActor

    def __init__(
        self,
        *,
        learning_rate: ScheduleLike = 1e-3,
        batch_size: Count = 64,
        critic: str = "sine",
        step_size: float = 0.1,
        min_cosine: float = 0.95,
        damping: float = 1e-4,
        preconditioned: bool = True,
        exploration_noise: ScheduleLike = 0.1,
        **settings: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **settings)
        self.batch_size = self.changeable("batch_size", batch_size, checks.count)
        self.critic_kind = checks.choice("critic", critic, [*ACTIVATIONS, "linear"])
        self.step_size = self.changeable("step_size", step_size, checks.number, 0)
        self.min_cosine = self.changeable("min_cosine", min_cosine, checks.number, 0, 1)
        self.damping = self.changeable("damping", damping, checks.number, 1e-12)
        self.preconditioned = self.changeable("preconditioned", preconditioned, checks.flag)
        self.exploration_noise = self.changeable("exploration_noise", exploration_noise, Schedule)

    def data_needs(self) -> DataNeeds:
        replay = ReplayNeeds(self.batch_size, self.gamma, 1, ratio=self.batch_size, warmup_steps=1000)
        return DataNeeds("Pendulum-v1", num_envs=1, rollout_steps=1, total_steps=20_000, replay=replay)

    def build_networks(self, spec: Spec) -> None:
        require_bounded_box(self, spec)
        sizes = self.layer_sizes(spec, usual=(64, 64), on_images=(64, 64))
        self.policy = NoisyActor(spec, self.make_encoder(spec), sizes)
        layers = () if self.critic_kind == "linear" else sizes
        self.critic = TangentCritic(
            critics_encoder(self, spec), self.policy.actions.size, layers, self.critic_kind
        )
        for addon in self.addons:
            addon.build(spec, self.policy.encoder.size)

    def configure_optimizers(self) -> Any:
        return self.optimization.make([*self.policy.parameters(), *self.addons.parameters()])

    def schedules(self) -> list[Schedule]:
        return [*super().schedules(), self.exploration_noise]

    def anneal(self) -> None:
        super().anneal()
        self.policy.noise_scale.fill_(self.exploration_noise(self.remaining))

    def make_updates(self) -> None:
        self.replay_loop.add_update(
            self.actor_losses, lambda batch: self.policy.encoder(batch["observation"]), self.only_optimizer()
        )

    def learn(self, batch: TensorDict) -> None:
        # Values that are compared must differ by the step alone, and not by dropout or rounding.
        with acting_mode(self), torch.autocast(self.device.type, enabled=False):
            self.step_critic(self.replay_loop.prepared(batch.copy())[0])
        self.active_updates[0].step()

    def td_target(self, batch: TensorDict) -> Tensor:
        successor = batch["next_observation"]
        future = self.critic(self.critic.encoder(successor), self.policy(self.policy.encoder(successor)))
        return batch["reward"] + batch["discount"] * future

    def step_critic(self, steps: TensorDict) -> None:
        weights: list[Tensor] = [weight for weight in self.critic.parameters() if weight.requires_grad]
        action = self.policy.actions.from_tree(steps["action"], steps.shape)
        with torch.enable_grad():
            value, gram = self.critic.gram(steps["observation"], action)
        errors = steps["weight"] * (self.td_target(steps) - value)
        require_finite({"the TD error": float(errors.sum())})
        precise_errors = to_float64(errors)
        pulls = precise_errors / len(errors)
        if self.preconditioned:
            ridge = self.damping * gram.diagonal().mean() * torch.eye(len(gram), device=gram.device)
            pulls = torch.linalg.solve(gram + ridge, precise_errors)
        direction = torch.autograd.grad(
            value, weights, pulls.float().to(value.device), materialize_grads=True
        )
        start, step = (torch.cat([part.flatten() for part in parts]) for parts in (weights, direction))
        step *= self.step_size

        def move(by: Tensor) -> None:
            torch._foreach_copy_(weights, views_like(start + by, weights))

        wanted = self.min_cosine * float(cosine(gram @ pulls, precise_errors))
        for _ in range(_MOST_BACKTRACKS * self.preconditioned):
            move(step)
            change = self.critic(self.critic.encoder(steps["observation"]), action) - value
            if torch.cosine_similarity(change, errors, 0, eps=1e-30) >= wanted:
                break
            step *= _BACKTRACK
        move(self.ranks.sum(step) / self.ranks.size)

    def actor_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        """Named scalars for one minibatch. Those of the critic are only logged, and give the `priority`."""
        seen = seen_by_critics(self.policy, self.critic, batch, features)
        with acting_mode(self):
            value = self.critic(seen, self.policy.actions.from_tree(batch["action"], batch.shape))
            terms = critic_terms([value], self.td_target(batch), batch["weight"], scale=1.0)
        return terms | {"actor": -self.critic(seen, self.policy(features)).mean()}
