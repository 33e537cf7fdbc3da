"""Algorithms from public names alone, one for each base class."""

import torch

from rl_lightning import DataNeeds, ReplayModule, RLModule, RolloutModule, nn, setting


class Plain(RLModule):
    """It knows nothing of normalisers or addons."""

    omits = ("hidden_sizes",)

    def data_needs(self):
        return DataNeeds("CartPole-v1", num_envs=2, rollout_steps=4, total_steps=16)

    def build_networks(self, spec):
        self.policy = nn.Actor(spec, self.make_encoder(spec), [4])

    def make_updates(self):
        self.add_update(self.losses, self.only_optimizer())

    def losses(self, batch):
        distribution = self.policy.distribution(
            self.policy.encoder(batch["observation"]), batch["action_mask"]
        )
        gain = self.gamma * batch["reward"] * distribution.log_prob(batch["action"])
        return {"policy": -nn.masked_mean(gain, batch["valid"])}

    def learn(self, batch):
        self.seen = batch
        self.active_updates[0].load(batch)
        self.active_updates[0].step()
        self.updates += 1


class Reinforce(RolloutModule):
    n_epochs = 1
    hidden_sizes = (4,)

    def build_networks(self, spec):
        self.policy = nn.Actor(spec, self.make_encoder(spec), self.hidden_sizes)

    def with_targets(self, batch):
        zeros, ends = torch.zeros_like(batch["reward"]), (batch["terminated"], batch["truncated"])
        return batch.set(
            "return", nn.generalized_advantages(batch["reward"], zeros, zeros, *ends, self.gamma, 1)
        )

    def losses(self, batch, features):
        log_prob = self.policy.distribution(features, batch["action_mask"]).log_prob(batch["action"])
        return {"policy": -self.mean(batch["return"] * log_prob, batch["valid"])}

    def mean(self, values, valid):
        return nn.masked_mean(values, valid)


class QLearning(ReplayModule):
    tau: float = setting(0.1, "how far each update moves the target.", low=0, high=1)
    batch_size = 8

    def data_needs(self):
        return DataNeeds("CartPole-v1", 1, 4, 1000, self.replay_needs())

    def build_networks(self, spec):
        self.policy = nn.EpsilonGreedy(spec, self.make_encoder(spec))
        self.policy.head = nn.QHead(
            self.policy.feature_size, self.layer_sizes(spec, [4]), spec.masks.size, False
        )
        self.target = nn.target_copy(self.policy)

    def target_networks(self):
        return {self.target: self.policy}

    def losses(self, batch, features):
        future = self.target.head.values(self.target.encoder(batch["next_observation"])).amax(-1)
        value = nn.value_of(self.policy.head.values(features), batch["action"])
        return {"value": (value - batch["reward"] - batch["discount"] * future).square().mean()}
