"""Distributions over returns widen to hold the returns that a task has."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn, tensor
from torch.testing import assert_close

from rl_lightning import CategoricalDQNModule, MuZeroModule, SamplerDataModule, load
from rl_lightning.callbacks import Snapshot
from rl_lightning.nn.atoms import move_atoms, widened
from rl_lightning.nn.functional.values import overshoot
from tests.helpers import fit, trainer

SEEN = np.ones(1, np.float32)


class Arms(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, pays, ends=True):
        self.pays, self.ends = pays, ends

    def reset(self, *, seed=None, options=None):
        return SEEN, {}

    def step(self, action):
        return SEEN, self.pays[action], self.ends, False, {}


def data(pays, ends=True, total_steps=1000, **settings):
    return SamplerDataModule(lambda: Arms(pays, ends), total_steps=total_steps, seed=0, **settings)


def values(module):
    return module.policy.head.values(module.policy.encoder(torch.ones(1, 1)))[0].tolist()


def test_overshoot_by_hand():
    atoms = tensor([-1.0, 0, 1])
    certain, even = tensor([[0.0, 0, 1]]), torch.full((1, 3), 1 / 3)
    assert_close(overshoot(torch.full((1, 3), -4.0), even, tensor([0.0]), -1, 1), tensor([3.0, 0]))
    # 0.2 + 0.9 is 0.1 beyond, at two thirds more than an even share, over a horizon of 10.
    assert_close(overshoot(0.2 + 0.9 * atoms[None], certain, tensor([0.9]), -1, 1), tensor([0, 2 / 3]))
    assert_close(overshoot(0.2 + 0.9 * atoms[None], even, tensor([0.9]), -1, 1), torch.zeros(2))


def test_widening_by_hand():
    assert widened(-1, 1, -1, 3) == (-1, 4) and widened(0, 2, -2, 1) == (-3, 2)
    layer = nn.Linear(1, 4)
    layer.weight.data, layer.bias.data = tensor([[9.0], [3], [6], [12]]), torch.zeros(4)
    move_atoms(layer, tensor([0.0, 1, 2]), tensor([0.0, 2, 4]), start=1)
    assert_close(layer.weight.flatten(), tensor([9.0, 4, 10, 10]))
    assert layer.bias.tolist() == [0, 0, 0, -5]


@pytest.mark.parametrize(
    ("pays", "settings"), [((200, 1000), {"compiled": True}), ((-1000, -200), {"dueling": True})]
)
def test_returns_beyond_the_atoms_are_learned_and_stored(pays, settings):
    module = fit(CategoricalDQNModule(learning_rate=3e-3, **settings), data(pays), Snapshot(dirpath="run"))
    assert values(module) == pytest.approx(pays, abs=30)
    assert values(load("run/last.ckpt")) == values(module)
    with pytest.raises(ValueError, match=r"v_max=100\.0"):
        trainer().fit(CategoricalDQNModule(v_max=50, **settings), data(pays), ckpt_path="run/last.ckpt")


def test_small_rewards_that_add_up_to_more_than_the_atoms_widen_them():
    settings = {"gamma": 0.9, "n_step": 1, "target_update_interval": 20, "learning_rate": 5e-3}
    module = CategoricalDQNModule(v_min=0, v_max=10, n_atoms=21, compiled=True, **settings)
    fit(module, data((2, 2), ends=False, total_steps=3000))
    assert values(module) == pytest.approx([20, 20], abs=1)


@pytest.mark.parametrize(("pays", "settings"), [((-100, 100), {}), ((200, 1000), {"clip_returns": True})])
def test_the_atoms_stay_where_returns_fit_or_are_to_be_clipped(pays, settings):
    module = fit(CategoricalDQNModule(hidden_sizes=[8], **settings), data(pays, total_steps=300))
    assert module.policy.head.support[[0, -1]].tolist() == [-100, 100]


def test_muzero_learns_rewards_beyond_its_atoms_and_stores_them():
    def rewards(module):
        networks = module.policy.networks
        return networks(networks.represent(torch.ones(2, 1)), torch.arange(2)).reward.tolist()

    settings = {"simulations": 2, "unroll_steps": 1, "n_step": 1, "batch_size": 16, "hidden_sizes": [16]}
    module = MuZeroModule(learning_rate=0.02, compiled=False, **settings)
    fit(
        module, data((400, 2000), total_steps=448, warmup_steps=192, replay_ratio=16), Snapshot(dirpath="run")
    )
    assert rewards(module) == pytest.approx([400, 2000], rel=0.1)
    assert rewards(load("run/last.ckpt")) == rewards(module)
