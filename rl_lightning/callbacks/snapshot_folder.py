"""Where a run's snapshots go, and which of the files that are there already are its own."""

import os
from pathlib import Path
from typing import NamedTuple

from rl_lightning.core.files import first_unused
from rl_lightning.core.log import logger
from rl_lightning.training import records
from rl_lightning.training.lightning import saved_replay
from rl_lightning.training.lightning.checkpoints import read_checkpoint
from rl_lightning.training.module import RLModule

LAST, BEST = "last.ckpt", "best.ckpt"
MARKS_KEY = "snapshot_marks"
"""In a checkpoint: a random word from each `Snapshot`, which is drawn anew for each `fit`."""


class Origin(NamedTuple):
    """What a `fit` starts from."""

    marks: list[str] | None = None
    """Of the `fit` that it goes on from, if that is known."""
    path: Path | None = None


def step_name(env_steps: int) -> str:
    return f"step-{env_steps:09d}.ckpt"


def in_the_way(folder: Path, origin: Origin, module: RLModule) -> list[Path]:
    """The files of another run, or those of this run from after the step that it has gone back to."""
    steps = list(folder.glob("step-*.ckpt"))
    named = [path for path in (folder / LAST, folder / BEST) if path.exists()]
    source = origin.path and origin.path.resolve()
    is_from_here = any(path.resolve() == source for path in [*named, *steps])
    is_own, is_current = is_from_here, False
    try:
        last = read_checkpoint(folder / LAST)
        record = records.find_record(last, folder / LAST)
    except (FileNotFoundError, ValueError):
        pass
    else:
        is_same_fit = origin.marks is not None and origin.marks == last.get(MARKS_KEY)
        is_own = (is_from_here or is_same_fit) and record["task"] == module.task
        goes_on_from_last = is_same_fit or source == (folder / LAST).resolve()
        is_current = goes_on_from_last and record["env_steps"] <= module.env_steps
    if not is_own:
        return [*named, *steps, *saved_replay.files_in(folder)]
    if is_current:
        return []
    later = [path for path in steps if _step_of(path) > module.env_steps]
    return [*(path for path in named if path.name == LAST), *later, *saved_replay.files_in(folder)]


def _step_of(path: Path) -> int:
    digits = path.stem.removeprefix("step-")
    return int(digits) if digits.isdecimal() else 0


def set_aside(folder: Path, paths: list[Path]) -> None:
    aside = first_unused(lambda number: folder / f"earlier-{number}")
    for path in filter(Path.exists, paths):
        place = aside / path.relative_to(folder)
        place.parent.mkdir(parents=True, exist_ok=True)
        os.replace(path, place)
    logger.warning(f"Moved the snapshots of an earlier run to {aside}.")
