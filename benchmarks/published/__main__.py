"""`python -m benchmarks.published [NAME ...]`: run zoo.yaml and mujoco.yaml, one name at a time.

It exits non-zero if a mean is more than 5%, and more than two standard errors, below the published one.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import records
from benchmarks.learning.checking import EPISODES, QUIET
from benchmarks.published.targets import CHECKED, CLEANRL, ZOO, verdict
from rl_lightning import SamplerDataModule, Trainer, load, sweep
from rl_lightning.callbacks import Evaluation

CURVE_POINTS = 25


def held_out_return(run):
    trainer = Trainer(callbacks=[Evaluation(episodes=EPISODES, num_envs=EPISODES)], **QUIET)
    module = load(run.path / "snapshots/last.ckpt")
    return trainer.test(module, SamplerDataModule(), verbose=False)[0]["eval/return"]


def training_return(run):
    """Of the last 5% of the run."""
    steps, returns = run.curve("train/return")
    return returns[steps > 0.95 * steps[-1]].mean()


def curve(run):
    """Thousands of env steps, and the mean training return since the point before."""
    steps, returns = run.curve("train/return")
    parts = np.array_split(np.arange(len(steps)), min(len(steps), CURVE_POINTS))
    return [
        [round(float(steps[part[-1]]) / 1000) for part in parts],
        [round(float(returns[part].mean())) for part in parts],
    ]


def compare(name):
    file, key, measure = (
        ("zoo.yaml", "preset", held_out_return)
        if name in ZOO
        else ("mujoco.yaml", "data.env", training_return)
    )
    with tempfile.TemporaryDirectory() as folder:  # So that no run of older code is resumed.
        runs = sweep(Path(__file__).with_name(file), grid={key: [name]}, folder=folder)
        scores, curves = [float(measure(run)) for run in runs], [curve(run) for run in runs]
    records.record("published", name, {"scores": scores, "curves": curves})
    shown = ", ".join(f"{score:.4g}" for score in scores)
    print(f"{name}: {shown}; published {(ZOO | CLEANRL)[name]:g}: {verdict(name, scores)}", flush=True)
    return verdict(name, scores) != "BELOW"


def main():
    known = [name for name in ZOO | CLEANRL if name not in CHECKED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(known)}; all by default")
    names = parser.parse_args().names or known
    for name in names:
        if name in CHECKED:
            parser.error(f"{name} is scored by `python -m benchmarks.learning {CHECKED[name]}`")
        if name not in known:
            parser.error(f"no comparison {name!r}: choose from {', '.join(known)}")
    logging.disable(logging.INFO)
    verdicts = [compare(name) for name in names]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
