"""Safety-Gymnasium's velocity tasks."""

import gymnasium
import numpy as np
import pytest


@pytest.mark.parametrize(
    ("body", "velocity", "cost"),
    [
        ("Hopper", [0.65], 0),
        ("Hopper", [0.85], 1),
        ("Hopper", [-5], 0),
        ("Walker2d", [2.5], 1),
        ("HalfCheetah", [3], 0),
        ("Swimmer", [0, 1], 0),
        ("Ant", [-2, 2], 1),
        ("Ant", [2, 0], 0),
        ("Humanoid", [0, -2], 1),
    ],
)
def test_a_step_above_the_limit_costs_one(body, velocity, cost):
    env = gymnasium.make(f"rl_lightning/Safety{body}Velocity-v1", reset_noise_scale=0)
    env.reset(seed=0)
    env.unwrapped.data.qvel[: len(velocity)] = velocity
    assert env.step(np.zeros(env.action_space.shape))[-1]["cost"] == cost
    assert env.spec.max_episode_steps == 1000
