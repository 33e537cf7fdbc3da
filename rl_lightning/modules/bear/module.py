"""Bootstrapping error accumulation reduction (Kumar et al. 2019, arXiv:1906.00949)."""

import functools
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import DataNeeds, ReplayNeeds
from rl_lightning.core.policy import acting_mode
from rl_lightning.core.schedules import ScheduleLike
from rl_lightning.core.settings import BUILT
from rl_lightning.core.specs import Spec
from rl_lightning.modules.bear.networks import BehaviourVAE
from rl_lightning.nn.critics import Critics
from rl_lightning.nn.functional.losses import mean_discrepancy
from rl_lightning.nn.layers import target_copy
from rl_lightning.nn.policies.continuous import SquashedActor
from rl_lightning.training.actor_critic_module import (
    actor_parameters,
    add_updates,
    critic_terms,
    critics_encoder,
    seen_by_critics,
)
from rl_lightning.training.module import RLModule
from rl_lightning.training.requirements import require_bounded_box

_LOG_MULTIPLIER_RANGE = (-5.0, 10.0)


class BEARModule(RLModule):
    """Offline RL for bounded Box actions: the actor keeps to the actions that the data could have taken.

    It takes every argument of `RLModule` too. `hidden_sizes=None` is (256, 256).

    Args:
        learning_rate: a number, "linear:START:END", or a function of the share of the run that remains.
        batch_size: transitions in a minibatch, per rank.
        n_critics: how many critics there are.
        tau: how far each update moves the target networks.
        target_samples: a target takes the best of this many actions.
        pessimism: their values are this much of the lowest critic's, and the rest of the highest's.
        mmd_limit: how far the actor's actions may be from the data's, in maximum mean discrepancy.
        mmd_samples: the actions of each from which that is estimated.
        kernel: "laplace" or "gaussian", on actions that run from -1 to 1.
        kernel_width: a distance is divided by twice this.
        multiplier: the weight of the discrepancy in the actor's loss. "auto" learns it, to keep the limit.
    """

    policy: SquashedActor

    def __init__(
        self,
        *,
        learning_rate: ScheduleLike = 1e-3,
        batch_size: Count = 128,
        n_critics: Count = 2,
        tau: float = 0.005,
        target_samples: Count = 10,
        pessimism: float = 0.75,
        mmd_limit: float = 0.05,
        mmd_samples: Count = 4,
        kernel: str = "laplace",
        kernel_width: float = 20.0,
        multiplier: float | str = "auto",
        **settings: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **settings)
        self.batch_size = self.changeable("batch_size", batch_size, checks.count)
        self.n_critics = self.changeable("n_critics", n_critics, checks.count, until=BUILT)
        self.tau = self.changeable("tau", tau, checks.number, 0, 1)
        self.target_samples = self.changeable("target_samples", target_samples, checks.count)
        self.pessimism = self.changeable("pessimism", pessimism, checks.number, 0, 1)
        self.mmd_limit = self.changeable("mmd_limit", mmd_limit, checks.number, 0)
        self.mmd_samples = self.changeable("mmd_samples", mmd_samples, checks.count)
        self.kernel = self.changeable("kernel", kernel, checks.choice, ["laplace", "gaussian"])
        self.kernel_width = self.changeable("kernel_width", kernel_width, checks.number, 1e-6)
        self.multiplier = self.changeable("multiplier", multiplier, checks.number_or_auto, 0)

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        if name == "multiplier" and self.spec is not None:
            self.log_multiplier.requires_grad_(self.multiplier is None)

    def data_needs(self) -> DataNeeds:
        replay = ReplayNeeds(self.batch_size, self.gamma, 1, ratio=self.batch_size)
        return DataNeeds("Pendulum-v1", num_envs=1, rollout_steps=1, total_steps=20_000, replay=replay)

    def build_networks(self, spec: Spec) -> None:
        require_bounded_box(self, spec)
        sizes = self.layer_sizes(spec, usual=(256, 256), on_images=(256, 256))
        self.policy = SquashedActor(spec, self.make_encoder(spec), sizes)
        self.critics = Critics(critics_encoder(self, spec), self.policy.actions.size, sizes, self.n_critics)
        self.behaviour = BehaviourVAE(self.critics.encoder.size, self.policy.actions.size, sizes)
        self.target_policy, self.target_critics = target_copy(self.policy), target_copy(self.critics)
        self.log_multiplier = nn.Parameter(torch.zeros(()), requires_grad=self.multiplier is None)
        for addon in self.addons:
            addon.build(spec, self.critics.encoder.size)

    def configure_optimizers(self) -> Any:
        critic = [*self.critics.parameters(), *self.behaviour.parameters(), *self.addons.parameters()]
        actor = [*actor_parameters(self.policy, self.critics), self.log_multiplier]
        return [self.optimization.make(critic), self.optimization.make(actor)]

    def make_updates(self) -> None:
        add_updates(self, self.critics, self.critic_losses, self.actor_losses)
        self.replay_loop.add_targets(
            {self.target_critics: self.critics, self.target_policy: self.policy}, self.tau
        )

    def learn(self, batch: TensorDict) -> None:
        for update in self.active_updates:
            update.step()
        self.log_multiplier.detach().clamp_(*_LOG_MULTIPLIER_RANGE)
        self.replay_loop.update_targets()

    def held_out_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        terms = self.critic_losses(batch, self.critics.encoder(batch["observation"]))
        return terms | {
            "train/mmd": self.actor_losses(batch, self.policy.encoder(batch["observation"]))["train/mmd"]
        }

    def critic_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        """Named scalars for one minibatch, as in `PPOModule.losses`, and a `priority` for each column."""
        with acting_mode(self):
            successor = batch["next_observation"]
            actions = self._draws(
                self.target_policy, self.target_policy.encoder(successor), self.target_samples
            )
            values = self.target_critics(
                self.target_critics.encoder(successor).expand(len(actions), -1, -1), actions
            )
            lowest, highest = (functools.reduce(pick, values) for pick in (torch.minimum, torch.maximum))
            future = (self.pessimism * lowest + (1 - self.pessimism) * highest).amax(0, keepdim=True)
            target = batch["reward"] + batch["discount"] * future
        action = self.policy.actions.from_tree(batch["action"], batch.shape)
        terms = critic_terms(self.critics(features, action), target, batch["weight"], scale=1.0)
        return terms | {"behaviour": self.behaviour.loss(features.detach(), action).mean()}

    def actor_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        """The same for the actor and the multiplier. `features` are the actor's."""
        actions = self._draws(self.policy, features, self.mmd_samples)
        seen = seen_by_critics(self.policy, self.critics, batch, features)
        with torch.no_grad():
            usual = self.behaviour.sample(seen.expand(len(actions), -1, -1))
        discrepancy = mean_discrepancy(actions, usual, self.kernel, self.kernel_width).mean()
        multiplier = self.log_multiplier.detach().exp() if self.multiplier is None else self.multiplier
        terms = {
            "actor": multiplier * discrepancy - self.critics.lowest(seen, actions[:1]).mean(),
            "train/mmd": discrepancy.detach(),
        }
        if self.multiplier is None:
            terms["multiplier"] = self.log_multiplier * (self.mmd_limit - discrepancy.detach())
            terms["train/multiplier"] = self.log_multiplier.detach().exp()
        return terms

    @staticmethod
    def _draws(policy: SquashedActor, features: Tensor, count: int) -> Tensor:
        """`[count, N, size]` actions for `[1, N]` features."""
        noise = torch.randn(count, features.shape[1], policy.actions.size, device=features.device)
        return policy.sample(features, noise)[0]
