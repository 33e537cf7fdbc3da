"""A run's own folder, and the record of how the run was made."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import itertools
import platform
import shlex
import shutil
import subprocess
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rl_lightning.core import redaction
from rl_lightning.core.files import first_unused, remove_partials, replacing
from rl_lightning.core.log import logger
from rl_lightning.experiments import run_config
from rl_lightning.experiments.results import records
from rl_lightning.training.lightning_package import Trainer, pl
from rl_lightning.training.module import RLModule

CHECKPOINT_KEY = "run"
_IDENTITY = "run.json"


def versions(root: Path) -> list[tuple[int, Path]]:
    names = {path.name.removeprefix("version_"): path for path in root.glob("version_*")}
    return [(int(name), path) for name, path in names.items() if name.isdecimal()]


def claim_folder(root: Path) -> Path:
    """A new `version_N`. Making it is the claim, so runs that start together get different ones."""
    root.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(max((number + 1 for number, _ in versions(root)), default=0))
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


@dataclasses.dataclass(frozen=True)
class RunIdentity:
    """`run.json`, by which a run knows its own checkpoints wherever they lie."""

    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    origin: str | None = None
    """The digest of the checkpoint that it started from."""
    has_unmarked: bool = False
    """Whether it began before checkpoints named their run."""

    @classmethod
    def read(cls, folder: Path) -> "RunIdentity":
        if not (record := records.read(folder / _IDENTITY)):
            return cls(has_unmarked=True)
        return cls(str(record.get("id")), record.get("origin"), bool(record.get("has_unmarked")))

    def write(self, folder: Path) -> None:
        records.write(folder / _IDENTITY, dataclasses.asdict(self))

    def marks(self, checkpoint: dict[str, Any]) -> bool:
        return checkpoint.get(CHECKPOINT_KEY) == self.id


def digest(path: str | Path) -> str | None:
    """None for what is no local file."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if Path(path).is_file() else None


@dataclasses.dataclass(eq=False)
class RunRecord(pl.Callback):
    """Writes what it takes to repeat a run, once its settings are resolved and have been accepted.

    In the folder of an earlier attempt, the logs go on from the step that the run resumes at.
    """

    folder: Path
    identity: RunIdentity
    arguments: Sequence[str]
    config_of: Callable[[Any], dict[str, Any]]

    def on_save_checkpoint(self, trainer: Trainer, module: RLModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[CHECKPOINT_KEY] = self.identity.id

    def on_train_start(self, trainer: Trainer, module: RLModule) -> None:
        is_continued = (self.folder / "config.yaml").exists()
        # An attempt with nothing to train has no part in how the run was made.
        if not trainer.is_global_zero or (is_continued and trainer.should_stop):
            return
        config = self.config_of(module)
        installed = (each.metadata for each in importlib.metadata.distributions())  # Each reading parses it.
        packages = {f"{each['Name']}=={each['Version']}" for each in installed}
        files = {
            "config.yaml": run_config.dump(config),
            "command.txt": shlex.join(["rl-lightning", *redaction.redact_arguments(self.arguments)]) + "\n",
            "packages.txt": "\n".join(
                [f"# Python {platform.python_version()}", *sorted(packages, key=str.lower), ""]
            ),
            "git.txt": _git_state(),
        }
        remove_partials(self.folder)
        self.identity.write(self.folder)
        for name, text in files.items():
            is_private = name == "config.yaml" and redaction.redact_env_kwargs(config) != config
            self._write(
                self.folder / name, text.encode(errors="surrogateescape"), module.env_steps, is_private
            )
        for each in trainer.loggers if is_continued else []:
            if hasattr(each, "go_on_after"):
                each.go_on_after(module.env_steps)
        where = f"goes on from env step {module.env_steps:,} in" if is_continued else "is written to"
        logger.info(f"This run {where} {self.folder}")

    def _write(self, path: Path, content: bytes, step: int, is_private: bool) -> None:
        """What held for the steps before is kept under another name."""
        former = path.read_bytes() if path.exists() else None
        if former is not None and former != content:
            stem = f"{path.stem}-until-{step:09d}"
            kept = first_unused(lambda number: path.with_stem(stem if number == 1 else f"{stem}-{number}"))
            with replacing(kept, is_private or not path.stat().st_mode & 0o044) as partial:
                partial.write_bytes(former)
        with replacing(path, is_private) as partial:
            partial.write_bytes(content)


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
