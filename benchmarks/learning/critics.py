"""The checks of discrete SAC, SAC-V, VIREL and PreQN."""

import gymnasium
import numpy as np
import torch

from benchmarks.learning.checking import Check
from rl_lightning import SACVModule


class ConstantReward(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, False, False, {}


def error_of_the_value(trainer):
    """Against 1 / (1 - 0.9)."""
    return abs(trainer.lightning_module.critics.lowest(torch.zeros(1, 1), torch.zeros(1, 1)).item() - 10)


class Baird(gymnasium.Env):
    """Baird's (1995) star. Any of 7 states leads to the last, and nothing pays, so every true value is 0."""

    observation_space, action_space = gymnasium.spaces.Box(0, 2, (8,)), gymnasium.spaces.Box(-1, 1, (1,))
    features = np.c_[np.diag([2] * 6 + [1]), [1] * 6 + [2]].astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.features[self.np_random.integers(7)], {}

    def step(self, action):
        return self.features[6], 0.0, False, True, {}


def largest_value(trainer):
    return trainer.lightning_module.critic(torch.tensor(Baird.features), torch.zeros(7, 1)).abs().max()


CONSTANT = {
    "data.env": ConstantReward,
    "data.total_steps": 4000,
    **{f"model.{name}": value for name, value in {"gamma": 0.9, "tau": 0.05, "hidden_sizes": [32]}.items()},
    "model.ent_coef": 0.5,
    "model": "rl_lightning.VIRELModule",
}
STAR = {"data.env": Baird, "data.total_steps": 3000, "model.critic": "linear", "model.gamma": 0.99}
CHECKS = {
    "discrete-sac": [Check("discrete-sac-cartpole", 475)],
    "sac-v": [Check("sac-v-pendulum", -200, is_strict=True)],
    "virel": [
        Check(
            "sac-v-pendulum",
            0.2,
            {"model": SACVModule},
            measure=error_of_the_value,
            ablation_mark=2,
            changes=CONSTANT,
            is_cost=True,
            score="VIREL's error in Q, on a constant reward",
            without="SAC-V",
        ),
        Check("virel-pendulum", -200, is_strict=True),
    ],
    "preqn": [
        Check(
            "preqn-pendulum",
            2,
            {"model.preconditioned": False},
            measure=largest_value,
            ablation_mark=1000,
            changes=STAR,
            is_cost=True,
            score="largest value on Baird's star",
            without="plain TD",
        ),
        Check("preqn-pendulum", -200, is_strict=True),
    ],
}
