"""`python -m benchmarks.published [FOLDER]`: score and plot the runs of the three sweeps beside it.

It exits non-zero if a mean is more than 5%, and more than two standard errors, below the published one.
"""

import logging
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.learning.checking import EPISODES, QUIET
from rl_lightning import SamplerDataModule, Trainer, load, read_runs
from rl_lightning.callbacks import Evaluation

ZOO = {
    "ppo-cartpole": 500,
    "ppo-acrobot": -73.5,
    "ppo-mountaincar": -110.4,
    "ppo-lunarlander": 242,
    "ppo-pendulum": -172,
    "a2c-cartpole": 500,
    "a2c-acrobot": -83.4,
    "a2c-mountaincar": -111.3,
    "a2c-lunarlander": 156,
    "a2c-pendulum": -163,
    "dqn-cartpole-50k": 500,
    "dqn-acrobot": -76.6,
    "dqn-mountaincar": -100.8,
    "dqn-lunarlander": 154,
    "sac-pendulum": -157,
    "td3-pendulum": -152,
    "ddpg-pendulum": -152,
    "recurrent-ppo-cartpole": 500,
}
CLEANRL = {"Hopper-v5": 2383, "HalfCheetah-v5": 1443, "Walker2d-v5": 2288}


def held_out_return(run):
    trainer = Trainer(callbacks=[Evaluation(episodes=EPISODES, num_envs=EPISODES)], **QUIET)
    module = load(run.path / "snapshots/last.ckpt")
    return trainer.test(module, SamplerDataModule(), verbose=False)[0]["eval/return"]


def training_return(run):
    """Of the last 5% of the run."""
    steps, returns = run.curve("train/return")
    return returns[steps > 0.95 * steps[-1]].mean()


def compare(name, runs, measure, published):
    if not runs or any(run.state != "finished" for run in runs):
        print(f"{name}: not finished")
        return False
    scores = np.array([measure(run) for run in runs])
    shown = f"{name}: {scores.mean():.4g} of {', '.join(f'{score:.4g}' for score in scores)}"
    if published is None:
        print(shown)
        return True
    error = scores.std(ddof=1) / np.sqrt(len(scores))
    holds = scores.mean() >= published - max(0.05 * abs(published), 2 * error)
    print(
        f"{shown}; standard error {error:.3g}; published {published:g}: {'ok' if holds else 'BELOW'}",
        flush=True,
    )
    return holds


def draw(panel, name, runs, published):
    for run in runs:
        steps, returns = run.curve("train/return")
        parts = np.array_split(np.arange(len(steps)), min(len(steps), 40))
        panel.plot([steps[part[-1]] / 1000 for part in parts], [returns[part].mean() for part in parts], lw=1)
    if published is not None:
        panel.axhline(published, color="grey", ls="--", lw=1)
    panel.set_title(name, fontsize=9)
    panel.tick_params(labelsize=7)


def main():
    logging.disable(logging.INFO)
    folder, figure = Path(*sys.argv[1:2] or ["runs"]), Figure((12, 8), layout="constrained")
    sweeps = [
        ("zoo", "preset", ZOO, held_out_return),
        ("mujoco", "data.env", CLEANRL, training_return),
        ("halfcheetah", "preset", dict.fromkeys(["sac-halfcheetah", "td3-halfcheetah"]), training_return),
    ]
    verdicts = []
    for sweep, key, table, measure in sweeps:
        every = read_runs(folder / sweep)
        for name, published in table.items():
            runs = [run for run in every if run.variant[key] == name]
            verdicts.append(compare(name, runs, measure, published))
            draw(figure.add_subplot(4, 6, len(verdicts)), name, runs, published)
    figure.supxlabel("thousands of env steps", fontsize=9)
    figure.supylabel("training return", fontsize=9)
    figure.savefig(folder / "published.png", dpi=90)
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
