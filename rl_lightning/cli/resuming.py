"""`fit --resume`: finding the run that a command goes on with."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rl_lightning.cli.run_folder import versions


class EarlierRun(NamedTuple):
    folder: Path
    config: dict[str, Any]


def identity(config: dict[str, Any]) -> dict[str, Any]:
    """What tells two runs apart. Any other setting may change on resuming."""
    seed = config.get("seed_everything")
    return {
        "model": (config.get("model") or {}).get("class_path"),
        "env": (config.get("data") or {}).get("env"),
        "data seed": (config.get("data") or {}).get("seed"),
        "seed": None if isinstance(seed, bool) else seed,
    }


def find_run(root: Path, wanted: dict[str, Any]) -> EarlierRun | None:
    """The newest whose identity has each value of `wanted` that is not None."""
    for _, folder in sorted(versions(root), reverse=True):
        if (path := folder / "config.yaml").is_file():
            try:
                config = yaml.safe_load(path.read_bytes())
                own = identity(config)
            except (yaml.YAMLError, AttributeError):
                raise ValueError(f"{path} is not a run's config. Mend it, or move its folder away.") from None
            if all(value in (None, own[name]) for name, value in wanted.items()):
                return EarlierRun(folder, config)
    return None


@contextlib.contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Keeps a second command out of a run that is under way. The system lets go however this process ends."""
    if os.name != "posix":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(
                f"The run in {folder} is still under way. Stop it first, or for another run change "
                "--seed_everything or --trainer.default_root_dir."
            ) from None
        except OSError:  # Some network file systems have no locks.
            pass
        yield
    finally:
        os.close(descriptor)
