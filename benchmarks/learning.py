"""`python -m benchmarks.learning [NAME ...]`: each system must reach its mark, and its ablation must not.

A check trains a shipped preset on three seeds and scores the final policy on 100 held-out episodes. The mark
applies to the median seed.
"""

import argparse
import logging
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean, median
from typing import NamedTuple

import gymnasium
import numpy as np

SEEDS = (0, 1, 2)
EPISODES = 100
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
}
NO_LEARNING = {"model.learning_rate": 0}
NO_MEMORY = {"model.recurrent": False}  # Such a policy does not see its previous action either.


def held_out(trainer):
    from rl_lightning import Trainer
    from rl_lightning.callbacks import Evaluation

    tester = Trainer(callbacks=[Evaluation(episodes=EPISODES)], **QUIET)
    return tester.test(trainer.lightning_module, trainer.datamodule, verbose=False)[0]


def held_out_return(trainer):
    return held_out(trainer)["eval/return"]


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
    import torch

    policy = trainer.lightning_module.policy
    masses = policy.head(policy.encoder(torch.zeros(1, dtype=torch.int64))).softmax(-1).flatten().detach()
    return min(float(masses[np.isclose(policy.head.support, side)].sum()) for side in (-1, 1))


class Check(NamedTuple):
    preset: str
    mark: float
    ablation: dict
    is_strict: bool = False
    measure: Callable = held_out_return
    ablation_mark: float | None = None
    """What the ablation must stay below, if that is less than the mark."""
    changes: tuple = ()
    """To the preset, for the system and its ablation alike."""

    def is_reached(self, scores):
        return median(scores) > self.mark if self.is_strict else median(scores) >= self.mark

    def is_missed(self, scores):
        return (
            not self.is_reached(scores) if self.ablation_mark is None else median(scores) < self.ablation_mark
        )


ON_A_COIN = {
    "data.env": Coin,
    "data.total_steps": 20_000,
    "model.learning_rate": "linear:1e-3:0",
    "model.n_atoms": 21,
    "model.v_min": -2,
    "model.v_max": 2,
}
CHECKS = {
    "ppo": [Check("ppo-cartpole", 475, NO_LEARNING)],
    "a2c": [Check("a2c-cartpole", 475, NO_LEARNING)],
    "recurrent-ppo": [Check("recurrent-ppo-recall", 0.95, NO_MEMORY, is_strict=True)],
    "recurrent-a2c": [Check("recurrent-a2c-recall", 0.95, NO_MEMORY, is_strict=True)],
    "dqn": [Check("dqn-cartpole", 475, NO_LEARNING)],
    "categorical-dqn": [
        Check("categorical-dqn-cartpole", 475, NO_LEARNING),
        Check(
            "categorical-dqn-cartpole",
            0.47,
            NO_LEARNING,
            measure=mass_of_the_lesser_mode,
            changes=tuple(ON_A_COIN.items()),
        ),
    ],
    "r2d1": [
        Check(
            "r2d1-recall",
            0.95,
            {"model.stored_state": False, "model.burn_in": 0},
            is_strict=True,
            measure=recall_beyond_the_cues_sequence,
        )
    ],
    **{
        name: [Check(f"{name}-pendulum", -200, NO_LEARNING, is_strict=True)]
        for name in ("ddpg", "td3", "sac")
    },
    "her": [
        Check(
            "td3-her-point",
            0.9,
            {"data.hindsight": False},
            is_strict=True,
            measure=success_rate,
            ablation_mark=0.2,
        )
    ],
}
# Run only by name, since they take longer and need an extra.
LONG_CHECKS = {
    "ppo-hopper": [Check("ppo-hopper", 2000, NO_LEARNING, is_strict=True)],
    "dqn-minatar": [Check("dqn-minatar-breakout", 7, NO_LEARNING, measure=training_return)],
}


def score(check, seed, overrides):
    import torch

    import rl_lightning
    from rl_lightning import presets
    from rl_lightning.core import configs

    torch.set_num_threads(1)
    config = configs.read(presets.find(check.preset))
    settings = {"model": config["model"]["init_args"], "data": config["data"]}
    for path, value in [*check.changes, *overrides.items()]:
        part, name = path.split(".")
        settings[part][name] = value
    module = getattr(rl_lightning, config["model"]["class_path"].rpartition(".")[2])(**settings["model"])
    logging.disable(logging.INFO)
    trainer = rl_lightning.Trainer(max_epochs=-1, **QUIET)
    trainer.fit(module, rl_lightning.SamplerDataModule(**settings["data"], seed=seed, sampler="serial"))
    return check.measure(trainer)


def run(name, check, pool):
    runs = [[pool.submit(score, check, seed, change) for seed in SEEDS] for change in ({}, check.ablation)]
    system, ablation = ([future.result() for future in futures] for futures in runs)
    passes = check.is_reached(system) and check.is_missed(ablation)
    measure = check.measure.__name__.replace("_", " ")
    print(f"{name}: {'ok' if passes else 'FAILED'} (preset {check.preset}, {measure}, mark {check.mark:g})")
    changed = ", ".join(f"{path.partition('.')[2]}={value}" for path, value in check.ablation.items())
    for label, scores in (("system", system), (changed, ablation)):
        print(
            f"  {label:<18} median {median(scores):.4g} of {', '.join(f'{each:.4g}' for each in scores)}",
            flush=True,
        )
    return passes


def main():
    checks = CHECKS | LONG_CHECKS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(checks)}")
    parser.add_argument("--list", action="store_true", help="print the checks that run by default")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, one thread each")
    options = parser.parse_args()
    if options.list:
        return print("\n".join(CHECKS))
    if unknown := [name for name in options.names if name not in checks]:
        parser.error(f"no check {unknown[0]!r}: choose from {', '.join(checks)}")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        verdicts = [run(name, check, pool) for name in options.names or CHECKS for check in checks[name]]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
