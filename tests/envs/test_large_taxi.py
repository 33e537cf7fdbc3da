"""Taxi on a finer map."""

import gymnasium
import numpy as np

from rl_lightning.envs.tasks.large_taxi import LargeTaxi, planned
from rl_lightning.envs.tasks.taxi import planned_taxi


def test_at_a_scale_of_one_it_is_gymnasiums_taxi():
    ours, theirs = LargeTaxi(1), planned_taxi().unwrapped
    for state, outcomes in theirs.P.items():
        row, column, passenger, destination = theirs.decode(state)
        for action, ((_, reached, reward, is_over),) in outcomes.items() if passenger != destination else ():
            ours._cell, ours._passenger, ours._destination, ours._step = (
                (row, column),
                passenger,
                destination,
                0,
            )
            observation, *rest, info = ours.step(action)
            assert [theirs.encode(*observation), *rest] == [reached, reward, is_over, False]
            assert np.array_equal(info["action_mask"], theirs.action_mask(reached))


def test_the_planner_drives_round_the_wall_and_delivers():
    env = planned(scale=2)
    env.reset(seed=0)
    taxi = env.unwrapped
    taxi._cell, taxi._passenger, taxi._destination = (0, 0), 1, 0
    env._observation, _ = taxi._observe()
    observation, reward, *_ = env.step(([1], np.array([1.0, 7.0])))
    assert (observation.tolist(), reward) == ([0, 9, 4, 0], -(4 + 9 + 4 + 1))
    assert env.step(([0], np.array([0.0, 9.0])))[0].tolist() == [0, 9, 4, 0]
    assert env.step(([1], np.zeros(2)))[1:3] == (20 - 17, True)


def test_an_episode_has_a_time_limit():
    env = gymnasium.make("rl_lightning/LargeTaxi-v0")
    env.reset(seed=0)
    assert [env.step(0)[3] for _ in range(400)] == [False] * 399 + [True]
