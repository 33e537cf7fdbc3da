"""Given the same weights and the same rollouts, the defaults take the same steps as Stable-Baselines3's."""

import numpy as np
import pytest
import stable_baselines3
import torch
from pytorch_lightning import Callback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from torch.testing import assert_close

from rl_lightning import A2CModule, PPOModule
from tests.helpers import fit, small_data


def pairs(module, peer):
    policy = peer.policy
    theirs = [*policy.mlp_extractor.policy_net.parameters(), *policy.action_net.parameters()]
    theirs += [*policy.mlp_extractor.value_net.parameters(), *policy.value_net.parameters()]
    theirs += [policy.log_std] if hasattr(policy, "log_std") else []
    ours = [*module.policy.mlp.parameters(), *module.critic.parameters(), *module.policy.head.parameters()]
    return list(zip(ours, theirs, strict=True))


class Shadow(Callback):
    def __init__(self, peer):
        self.peer = peer
        peer.set_logger(Logger(None, []))

    def on_train_start(self, trainer, module):
        for ours, theirs in pairs(module, self.peer):
            theirs.data.copy_(ours)

    def on_train_batch_start(self, trainer, module, batch, index):
        buffer, value_of = self.peer.rollout_buffer, self.peer.policy.predict_values
        buffer.reset()
        with torch.no_grad():
            for row in batch:
                successor = value_of(row["next_observation"]).squeeze(-1)
                reward = row["reward"] + self.peer.gamma * successor * (row["truncated"] & ~row["terminated"])
                arrays = [
                    field.numpy() for field in (row["observation"], row["action"], reward, row["first"])
                ]
                buffer.add(*arrays, value_of(row["observation"]), row["log_prob"])
        buffer.compute_returns_and_advantage(successor, np.asarray(row["terminated"] | row["truncated"]))
        self.peer.train()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize(("module_class", "name"), [(PPOModule, "PPO"), (A2CModule, "A2C")])
def test_the_same_steps(module_class, name, env, compiled):
    # One minibatch of 64 is the whole rollout, so shuffling makes no difference.
    peer = getattr(stable_baselines3, name)(
        "MlpPolicy", make_vec_env(env, 4), n_steps=16, ent_coef=0.01, device="cpu"
    )
    data = small_data(env, env_kwargs={"max_episode_steps": 20}, num_envs=4, total_steps=6 * 64)
    module = fit(module_class(ent_coef=0.01, compiled=compiled), data, Shadow(peer))
    for ours, theirs in pairs(module, peer):
        assert_close(ours, theirs, atol=2e-5, rtol=0)
    assert module.critic[-1].bias.abs() > 2e-3
