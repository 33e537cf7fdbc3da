"""A run's own folder, and the record of how the run was made."""

import contextlib
import importlib.metadata
import itertools
import platform
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rl_lightning.core.notices import logger
from rl_lightning.fitting.lightning import pl


def claim_folder(root: Path) -> Path:
    """A new `version_N`. Making it is the claim, so runs that start together get different ones."""
    root.mkdir(parents=True, exist_ok=True)
    taken = [path.name.removeprefix("version_") for path in root.glob("version_*")]
    numbers = itertools.count(max((int(name) + 1 for name in taken if name.isdecimal()), default=0))
    while True:
        folder = root / f"version_{next(numbers)}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder


def discard_if_unused(folder: Path) -> None:
    """Remove the folder of a run that was refused. Loggers write a little even then."""
    files = [path for path in folder.rglob("*") if not path.is_dir()]
    if all(path.name.startswith(("hparams.yaml", "events.out.")) for path in files):
        shutil.rmtree(folder, ignore_errors=True)


class FolderTensorBoard(pl.loggers.TensorBoardLogger):
    """Writes into the very folder that it is given. The stock logger would expand a `$NAME` in its path."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, name="", version="", default_hp_metric=False)

    @property
    def log_dir(self) -> str:
        return self.save_dir


class RunRecord(pl.Callback):
    """Writes what it takes to repeat a run, once its settings are resolved and have been accepted."""

    def __init__(self, folder: Path, arguments: Sequence[str], dump_config: Callable[[Any], str]) -> None:
        self._folder = folder
        self._arguments = arguments
        self._dump_config = dump_config

    def on_fit_start(self, trainer: pl.Trainer, module: Any) -> None:
        if not trainer.is_global_zero:
            return
        packages = {f"{each.name}=={each.version}" for each in importlib.metadata.distributions()}
        files = {
            "config.yaml": self._dump_config(module),
            "command.txt": shlex.join(["rl-lightning", *self._arguments]) + "\n",
            "packages.txt": "\n".join(
                [f"# Python {platform.python_version()}", *sorted(packages, key=str.lower), ""]
            ),
            "git.txt": _git_state(),
        }
        for name, text in files.items():
            (self._folder / name).write_text(text, encoding="utf-8", errors="surrogateescape")
        logger.info(f"This run is written to {self._folder}")


def _git_state() -> str:
    """The commit of the working directory, followed by the files that differ from it."""
    try:
        return "".join(
            subprocess.run(["git", *command], capture_output=True, check=True, timeout=20).stdout.decode(
                errors="replace"
            )
            for command in (["rev-parse", "HEAD"], ["status", "--short", "--untracked-files=no"])
        )
    except (OSError, subprocess.SubprocessError):
        return "The working directory is not in a git repository with a commit.\n"
