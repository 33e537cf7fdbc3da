"""`fit --resume`: finding the run that a command goes on with."""

from pathlib import Path
from typing import Any, NamedTuple

from rl_lightning.cli.run_folder import versions
from rl_lightning.core import configs


class EarlierRun(NamedTuple):
    folder: Path
    config: dict[str, Any]


def identity(config: dict[str, Any]) -> dict[str, Any]:
    """What tells two runs apart. Any other setting may change on resuming."""
    seed = config.get("seed_everything")
    return {
        "model": (config.get("model") or {}).get("class_path"),
        "env": (config.get("data") or {}).get("env"),
        "data set": (config.get("data") or {}).get("path"),
        "data seed": (config.get("data") or {}).get("seed"),
        "seed": None if isinstance(seed, bool) else seed,
    }


def find_run(root: Path, wanted: dict[str, Any]) -> EarlierRun | None:
    """The newest whose identity has each value of `wanted` that is not None."""
    runs = (_read_run(folder) for _, folder in sorted(versions(root), reverse=True))
    return next((run for run in runs if run and not _differences(run, wanted)), None)


def run_in(folder: Path, wanted: dict[str, Any]) -> EarlierRun | None:
    if (run := _read_run(folder)) and (differences := _differences(run, wanted)):
        raise ValueError(f"The run in {folder} has {differences}. For another run, change --run_dir.")
    return run


def _read_run(folder: Path) -> EarlierRun | None:
    if not (path := folder / "config.yaml").is_file():
        return None
    try:
        identity(config := configs.read(path))
        return EarlierRun(folder, {**config, "trainer": dict(config["trainer"])})
    except (ValueError, AttributeError, KeyError, TypeError):
        raise ValueError(f"{path} is not a run's config. Mend it, or move its folder away.") from None


def _differences(run: EarlierRun, wanted: dict[str, Any]) -> str:
    own = identity(run.config)
    names = (name for name, value in wanted.items() if value not in (None, own[name]))
    return " and ".join(f"the {name} {own[name]}, not {wanted[name]}" for name in names)
