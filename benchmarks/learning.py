"""`python -m benchmarks.learning [NAME ...]`: each system must reach its mark, and its ablation must not.

A check trains a shipped preset on three seeds and scores the final policy on 100 held-out episodes. The mark
applies to the median seed.
"""

import argparse
import logging
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import NamedTuple

SEEDS = (0, 1, 2)
EPISODES = 100
NO_LEARNING = {"learning_rate": 0}
NO_MEMORY = {"recurrent": False}  # Such a policy does not see its previous action either.


class Check(NamedTuple):
    preset: str
    mark: float
    ablation: dict
    is_strict: bool = False

    def is_reached(self, scores):
        return median(scores) > self.mark if self.is_strict else median(scores) >= self.mark


CHECKS = {
    "ppo": Check("ppo-cartpole", 475, NO_LEARNING),
    "a2c": Check("a2c-cartpole", 475, NO_LEARNING),
    "recurrent-ppo": Check("recurrent-ppo-recall", 0.95, NO_MEMORY, is_strict=True),
    "recurrent-a2c": Check("recurrent-a2c-recall", 0.95, NO_MEMORY, is_strict=True),
}
# Run only by name, since they take longer and need an extra.
LONG_CHECKS = {"ppo-hopper": Check("ppo-hopper", 2000, NO_LEARNING, is_strict=True)}


def score(preset, seed, overrides):
    import torch
    import yaml

    import rl_lightning
    from rl_lightning.callbacks import Evaluation
    from rl_lightning.cli import presets

    torch.set_num_threads(1)
    config = yaml.safe_load(presets.paths()[preset].read_text())
    module_class = getattr(rl_lightning, config["model"]["class_path"].rpartition(".")[2])
    module = module_class(**config["model"]["init_args"] | overrides)
    data = rl_lightning.SamplerDataModule(**config["data"], seed=seed, sampler="serial")
    logging.disable(logging.INFO)
    quiet = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
    }
    rl_lightning.Trainer(max_epochs=-1, **quiet).fit(module, data)
    tester = rl_lightning.Trainer(callbacks=[Evaluation(episodes=EPISODES)], **quiet)
    return tester.test(module, data, verbose=False)[0]["eval/return"]


def run(name, check, pool):
    runs = [
        [pool.submit(score, check.preset, seed, change) for seed in SEEDS] for change in ({}, check.ablation)
    ]
    system, ablation = ([future.result() for future in futures] for futures in runs)
    passes = check.is_reached(system) and not check.is_reached(ablation)
    print(f"{name}: {'ok' if passes else 'FAILED'} (preset {check.preset}, mark {check.mark:g})")
    changed = ", ".join(f"{setting}={value}" for setting, value in check.ablation.items())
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
        verdicts = [run(name, checks[name], pool) for name in options.names or CHECKS]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
