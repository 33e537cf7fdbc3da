"""Short runs in which off-policy modules learn and their ablations do not."""

import pytest

from rl_lightning import (
    CategoricalDQNModule,
    DQNModule,
    R2D1Module,
    SACModule,
    SamplerDataModule,
    TD3Module,
)
from rl_lightning.callbacks import Evaluation
from tests.helpers import fit, trainer

pytestmark = pytest.mark.optimised


def scores(module, **data):
    data = SamplerDataModule(seed=0, **data)
    fit(module, data)
    return trainer(Evaluation(episodes=50)).test(module, data, verbose=False)[0]


@pytest.mark.parametrize("module_class", [DQNModule, CategoricalDQNModule])
def test_q_learning_balances_the_pole(module_class):
    assert scores(module_class(), total_steps=20_000)["eval/return"] > 120
    assert scores(module_class(learning_rate=0), total_steps=200)["eval/return"] < 60


@pytest.mark.parametrize("module_class", [TD3Module, SACModule])
def test_an_actor_critic_swings_the_pendulum_up(module_class):
    settings = {"hidden_sizes": [64, 64], "batch_size": 64, "gamma": 0.98, "n_step": 3}
    assert scores(module_class(learning_rate=2e-3, **settings), total_steps=8000)["eval/return"] > -400
    assert scores(module_class(learning_rate=0, **settings), total_steps=200)["eval/return"] < -900


def test_r2d1_solves_recall_only_with_memory():
    assert scores(R2D1Module(recurrent=16, compiled=True), total_steps=15_000)["eval/return"] > 0.95
    assert scores(R2D1Module(recurrent=False, compiled=True), total_steps=15_000)["eval/return"] < 0.75


def test_sparse_goals_are_reached_only_with_hindsight():
    def success(hindsight):
        module = TD3Module(hidden_sizes=[64, 64], batch_size=128, gamma=0.95, exploration_noise=0.2)
        data = {"env": "rl_lightning/PointGoal-v0", "total_steps": 5000, "warmup_steps": 1000}
        return scores(module, hindsight=hindsight, **data)["eval/info/final/is_success"]

    assert success(True) > 0.8 and success(False) < 0.2
