"""The command line, in this process."""

import csv
import shlex

from rl_lightning.experiments.cli import main

SHORT = "--data.total_steps 5e2 --evaluation.episodes 2 --trainer.accelerator cpu"


def cli(line):
    main(shlex.split(line))


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def last(version):
    return f"runs/version_{version}/snapshots/last.ckpt"
