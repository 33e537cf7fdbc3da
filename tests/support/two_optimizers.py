"""A small module with two optimisers, a shared encoder, a target network and an unused parameter."""

import copy

import torch
from torch import nn

from rl_lightning.core.contracts import DataNeeds
from rl_lightning.nn.observations import ObservationEncoder
from rl_lightning.nn.policies.actor import Actor
from rl_lightning.training.module import RLModule
from tests.support.helpers import NormEncoder


class TwoOptimizers(RLModule):
    def __init__(self, compiled=False):
        super().__init__(
            learning_rate=1e-3,
            max_grad_norm=1.0,
            optimizer="Adam",
            optimizer_kwargs=None,
            encoder=NormEncoder,
            addons=(),
            compiled=compiled,
        )

    def data_needs(self):
        return DataNeeds("CartPole-v1", 2, 16, 128)

    def build_networks(self, spec):
        self.policy = Actor(spec, ObservationEncoder(spec.observations, self.encoder_factory, False), [8], 0)
        self.critic = nn.Linear(8, 2)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.unused = nn.Parameter(torch.ones(3))

    def configure_optimizers(self):
        critic = [*self.critic.parameters(), *self.policy.encoder.parameters(), self.unused]
        return [self.optimization.make(critic), torch.optim.RMSprop(self.policy.parameters(), 1e-3, eps=1e-3)]

    def make_updates(self):
        for losses, optimizer in zip(
            [self.critic_losses, self.actor_losses], self.trainer.optimizers, strict=True
        ):
            self.add_update(losses, optimizer)

    def updates_per_collection(self, rollout_steps, num_envs):
        return 3

    def critic_losses(self, batch):
        with torch.no_grad():
            future = (
                self.target(self.policy.encoder(batch["next_observation"])).amax(-1) * ~batch["terminated"]
            )
        values = self.critic(self.policy.encoder(batch["observation"])).gather(-1, batch["action"][..., None])
        return {"critic": nn.functional.mse_loss(values.squeeze(-1), batch["reward"] + 0.9 * future)}

    def actor_losses(self, batch):
        features = self.policy.encoder(batch["observation"])
        choices = torch.distributions.Categorical(logits=self.policy.mlp(features))
        return {"actor": -(choices.probs * self.critic(features)).mean()}

    def learn(self, batch):
        for update in self.active_updates:
            update.load(batch)
        for _ in range(3):
            for update in self.active_updates:
                update.step()
            for target, online in zip(self.target.parameters(), self.critic.parameters(), strict=True):
                target.lerp_(online.detach(), 0.1)
            self.updates += 1
