"""The small JSON files in a run's folder: how far it got, and which variant of a sweep it is."""

import json
import platform
import time
from pathlib import Path
from typing import Any

from rl_lightning.core.files import is_held, replacing

FORMAT_VERSION = 1
STATUS, VARIANT = "status.json", "sweep.json"
_SILENCE_SECONDS = 900


def write(path: Path, record: dict[str, Any], is_private: bool = False) -> None:
    with replacing(path, is_private) as partial:
        partial.write_text(json.dumps({"version": FORMAT_VERSION, **record}, indent=2) + "\n")


def as_stored(value: Any) -> Any:
    """As it would be read back: JSON's keys are text."""
    return json.loads(json.dumps(value))


def read(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        record = json.loads(path.read_bytes())
        is_newer = record["version"] > FORMAT_VERSION
    except FileNotFoundError:
        return {}
    except (ValueError, LookupError, TypeError):
        raise ValueError(f"{path} is damaged, or was not written by rl_lightning. Move it away.") from None
    if is_newer:
        raise ValueError(f"{path} has format version {record['version']}. Upgrade rl_lightning.")
    return record


def write_status(folder: Path, state: str, **facts: Any) -> None:
    write(folder / STATUS, {"state": state, "host": platform.node(), **facts})


def read_status(folder: Path) -> dict[str, Any]:
    """Its `state` is running, finished, stopped or failed. A run that was killed could not say so itself."""
    status = read(folder / STATUS)
    if status.get("state") == "starting":  # A sweep has started it, and it does not hold its folder yet.
        status["state"] = "running" if _is_recent(folder) else "stopped"
    elif status.get("state") == "running":
        is_alive = is_held(folder)
        # Locks are often not seen from another machine.
        if is_alive is None or (not is_alive and status.get("host") != platform.node()):
            is_alive = _is_recent(folder)
        if not is_alive:
            status = read(folder / STATUS)  # It may have ended just now.
            if status["state"] == "running":
                status |= {"state": "failed", "error": "killed"}
    return status


def _is_recent(folder: Path) -> bool:
    return time.time() - (folder / STATUS).stat().st_mtime < _SILENCE_SECONDS
