"""The checks of BEAR and of the dynamics model."""

import functools
import os

import gymnasium
import numpy as np
import torch

from benchmarks.learning.checking import Check, Made, collected, held_out_return, preset_data

POINT = {"env": "rl_lightning/PointMass-v0", "env_kwargs": {"dimensions": 6}}


@functools.cache
def timid_play(seed):
    """10,000 steps of a controller that pushes too softly, with little noise, as D4RL's arrays."""
    env, generator, rows = (
        gymnasium.make(POINT["env"], **POINT["env_kwargs"]),
        np.random.default_rng(seed),
        [],
    )
    observation, _ = env.reset(seed=seed)
    while len(rows) < 9_990:
        action = np.clip(
            -float(os.environ.get("G", 0.5)) * observation[:6]
            + float(os.environ.get("S", 0.1)) * generator.normal(size=6),
            -1,
            1,
        ).astype("f")
        successor, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, terminated, truncated, successor))
        observation = env.reset()[0] if truncated else successor
    names = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations")
    np.savez(
        path := f"timid-{os.getpid()}-{seed}.npz", **dict(zip(names, zip(*rows, strict=True), strict=True))
    )
    return path


def gain_over_the_data(trainer):
    with np.load(trainer.datamodule.paths[0]) as data:
        return held_out_return(trainer) - data["rewards"].sum() / data["timeouts"].sum()


def overestimate(trainer):
    """The critics' value of the policy's first action, less the discounted return that follows."""
    module, env, gaps = trainer.lightning_module, gymnasium.make(POINT["env"], **POINT["env_kwargs"]), []
    for episode in range(20):
        observation = env.reset(seed=1000 + episode)[0]
        gap = module.critics.lowest(seen := torch.tensor(observation), module.policy(seen)).item()
        for step in range(300):  # The critics bootstrap through time limits.
            observation, reward, *_ = env.step(module.predict(observation)[0])
            gap -= module.gamma**step * reward
        gaps.append(gap)
    return np.mean(gaps)


def held_out_error(trainer):
    return trainer.callback_metrics["val/loss/observation"]


ON_NARROW_DATA = {"data.path": Made(timid_play), **{f"data.{name}": value for name, value in POINT.items()}}
NO_MULTIPLIER = {"model.multiplier": 0}
MASS_HIDDEN = Made(
    collected, arguments="--env rl_lightning/PointMass-v0 --env_kwargs.mass_ratio 2 --steps 2e4"
)
CHECKS = {
    "bear": [
        Check("bear-point", 0, NO_MULTIPLIER, measure=gain_over_the_data, changes=ON_NARROW_DATA),
        Check("bear-point", 2, NO_MULTIPLIER, measure=overestimate, changes=ON_NARROW_DATA, is_cost=True),
    ],
    "dynamics": [
        Check(
            "dynamics-point",
            2e-5,
            {"data.path": MASS_HIDDEN},
            measure=held_out_error,
            ablation_mark=2e-4,
            changes=preset_data("dynamics-point"),
            is_cost=True,
        )
    ],
}
