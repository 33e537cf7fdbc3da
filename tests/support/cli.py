"""The command line, in this process."""

import csv
import shlex
from unittest import mock

from rl_lightning.experiments.cli import main
from rl_lightning.experiments.fit.lightning_cli import CLI

SHORT = "--data.total_steps 5e2 --evaluation.episodes 2 --trainer.accelerator cpu"


def cli(line):
    """Lightning builds a parser for each command, and those of the others are a fifth of a short run."""
    words, usual = shlex.split(line), CLI.subcommands()
    with mock.patch.object(
        CLI, "subcommands", return_value={words[0]: usual[words[0]]} if words[0] in usual else usual
    ):
        main(words)


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def last(version):
    return f"runs/version_{version}/snapshots/last.ckpt"
