"""Hindsight on envpool's Fetch, whose rule for rewards we restate."""

import contextlib

import numpy as np
import pytest
from gymnasium.wrappers.vector import TransformReward

from rl_lightning import SamplerDataModule, TD3Module
from rl_lightning.envs.goals import GoalRules
from rl_lightning.envs.maker import EnvMaker
from tests.support.extras import needs_envpool
from tests.support.helpers import KeepReplay, fit

pytestmark = [needs_envpool, pytest.mark.xdist_group("suites")]


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("FetchReach-v4", {}),
        ("FetchReach-v4", {"distance_threshold": 0.02, "frame_stack": 2}),
        ("FetchReachDense-v4", {}),
    ],
)
def test_compute_reward_gives_what_the_pool_pays(task, settings):
    with contextlib.closing(EnvMaker(f"envpool/{task}", settings).make(2)) as pool:
        observation, paid = pool.reset(seed=0)[0], set()
        for _ in range(15):
            way = (observation["desired_goal"] - observation["achieved_goal"]).reshape(2, -1, 3)[:, -1]
            observation, reward, *_ = pool.step(np.c_[(10 * way).clip(-1, 1), np.zeros(2)].astype(np.float32))
            computed = pool.compute_reward(observation["achieved_goal"], observation["desired_goal"], None)
            assert computed == pytest.approx(reward, abs=1e-6)
            paid |= set(reward)
    assert len(paid) > 1


def test_hindsight_rewards_the_goals_that_it_swaps_in(caplog):
    sizes = {"num_envs": 2, "total_steps": 128, "warmup_steps": 120}
    data = SamplerDataModule("envpool/FetchReach-v4", hindsight=True, seed=0, **sizes)
    fit(TD3Module(hidden_sizes=[8], compiled=False), data, keep := KeepReplay())
    batch, _ = keep.replay.sample(500, np.random.default_rng(0), 1.0)
    way = batch["next_observation", "achieved_goal"] - batch["next_observation", "desired_goal"]
    is_reached = np.linalg.norm(way, axis=-1) <= 0.05
    assert 0.1 < is_reached.mean() < 0.9 and (batch["reward",] == is_reached - 1.0).all()
    assert "other rewards" not in caplog.text


def test_a_wrapper_that_changes_a_pools_rewards_is_noticed(caplog):
    def doubled(num_envs):
        return TransformReward(EnvMaker("envpool/FetchReach-v4").make(num_envs), lambda reward: 2 * reward)

    GoalRules(EnvMaker(doubled), seed=0).close()
    assert "other rewards" in caplog.text


def test_a_pool_whose_rule_is_not_known_is_refused():
    with pytest.raises(ValueError, match="compute_reward"):
        GoalRules(EnvMaker("envpool/PointMaze_UMaze-v3"), seed=0)
