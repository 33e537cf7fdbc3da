"""Short runs in which modules learn and their ablations do not."""

import gymnasium
import pytest
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from rl_lightning import (
    CategoricalDQNModule,
    DQNModule,
    PPOModule,
    R2D1Module,
    SACModule,
    SamplerDataModule,
    TD3Module,
)
from rl_lightning.callbacks import Evaluation
from tests.support.helpers import fit, trainer


def final_return(module, data):
    fit(module, data)
    return trainer(Evaluation(episodes=50)).test(module, data, verbose=False)[0]["eval/return"]


@pytest.mark.optimised
def test_the_default_call_solves_cartpole_by_stable_baselines_own_measure():
    module = fit(PPOModule(), SamplerDataModule())
    assert 100_000 <= module.env_steps < 102_048
    assert evaluate_policy(module, Monitor(gymnasium.make("CartPole-v1")))[0] >= 475
    assert final_return(PPOModule(learning_rate=0), SamplerDataModule(total_steps=1)) < 200


@pytest.mark.optimised
def test_memory_solves_recall_and_nothing_else_does():
    def score(recurrent):
        data = SamplerDataModule("rl_lightning/Recall-v0", env_kwargs={"delay": 3}, total_steps=30_000)
        return final_return(PPOModule(recurrent=recurrent), data)

    assert score(True) > 0.95
    assert score(False) < 0.75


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
