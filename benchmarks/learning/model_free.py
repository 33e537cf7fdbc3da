"""The checks of policy gradients, Q-learning and the actor-critics."""

from statistics import fmean

import gymnasium
import numpy as np
import torch

from benchmarks.learning.checking import Check, held_out

NO_MEMORY = {"model.recurrent": False}  # Such a policy does not see its previous action either.


def length(trainer):
    return held_out(trainer)["eval/length"]


def success_rate(trainer):
    return held_out(trainer)["eval/info/final/is_success"]


def recall_beyond_the_cues_sequence(trainer):
    scores = held_out(trainer)
    return fmean(scores[f"eval/info/recalled_at_{step}"] for step in (12, 24, 40))


def training_return(trainer):
    """Of the last 100 episodes, exploration included."""
    return fmean(next(each.recent_returns for each in trainer.callbacks if hasattr(each, "recent_returns")))


class Coin(gymnasium.Env):
    """One step, which pays -1 or 1."""

    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(self.np_random.choice([-1, 1])), True, False, {}


def mass_of_the_lesser_mode(trainer):
    """0.5 if the distribution of returns is exactly the coin's."""
    policy = trainer.lightning_module.policy
    masses = policy.head(policy.encoder(torch.zeros(1, dtype=torch.int64))).softmax(-1).flatten().detach()
    return min(float(masses[np.isclose(policy.head.support, side)].sum()) for side in (-1, 1))


ON_A_COIN = {
    "data.env": Coin,
    "data.total_steps": 20_000,
    "model.learning_rate": "linear:1e-3:0",
    "model.n_atoms": 21,
    "model.v_min": -2,
    "model.v_max": 2,
}
CHECKS = {
    "ppo": [Check("ppo-cartpole", 475)],
    "tensor-env": [Check("ppo-tensor-cartpole", 475)],
    "simulator": [
        Check(
            "ppo-vmas-navigation",
            50,
            measure=length,
            is_cost=True,
            score="steps to both goals, of at most 100",
        )
    ],
    "a2c": [Check("a2c-cartpole", 475)],
    "recurrent-ppo": [Check("recurrent-ppo-recall", 0.95, NO_MEMORY, is_strict=True, without="no memory")],
    "recurrent-a2c": [Check("recurrent-a2c-recall", 0.95, NO_MEMORY, is_strict=True, without="no memory")],
    "dqn": [Check("dqn-cartpole", 475)],
    "categorical-dqn": [
        Check("categorical-dqn-cartpole", 475),
        Check(
            "categorical-dqn-cartpole",
            0.47,
            measure=mass_of_the_lesser_mode,
            changes=ON_A_COIN,
            score="on a coin that pays ±1, the mass on the lesser mode",
        ),
    ],
    "r2d1": [
        Check(
            "r2d1-recall",
            0.95,
            {"model.stored_state": False, "model.burn_in": 0},
            is_strict=True,
            measure=recall_beyond_the_cues_sequence,
            score="recall of cues from before the replayed sequence",
            without="no stored state or burn-in",
        )
    ],
    **{name: [Check(f"{name}-pendulum", -200, is_strict=True)] for name in ("ddpg", "td3", "sac")},
    "her": [
        Check(
            "td3-her-point",
            0.9,
            {"data.hindsight": False},
            is_strict=True,
            measure=success_rate,
            ablation_mark=0.2,
            score="success rate",
            without="no hindsight",
        )
    ],
}
LONG_CHECKS = {
    "ppo-hopper": [Check("ppo-hopper", 2000, is_strict=True)],
    "dqn-minatar": [
        Check(
            "dqn-minatar-breakout",
            7,
            measure=training_return,
            score="return of the last 100 training episodes",
        )
    ],
}
