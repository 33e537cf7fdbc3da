"""What a sweep file, or a call of `sweep`, asks for."""

import inspect
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_lightning.core import checks, configs
from rl_lightning.experiments.run_config import SECTIONS

FORMAT_VERSION = 1
MOST_RUNS = 100_000
_COUNTS = {"slots": 1, "cpus_per_run": 1, "gpus_per_run": 0, "runs_per_gpu": 1}
_WHAT_TO_TRAIN = ["preset", "config", "settings", "grid", "together"]
_KEYS = [*_WHAT_TO_TRAIN, "seeds", "folder", *_COUNTS, "affinity", "ray", "version"]

Axis = list[dict[str, Any]]
"""The choices along one dimension of the grid. Each sets one key, or several that move together."""


class Request:
    def __init__(self, file: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> None:
        given = {} if file is None else configs.read(file)
        if isinstance(given.get("config"), str):
            given["config"] = str(Path(file or "").expanduser().parent / Path(given["config"]).expanduser())
        given = {key: value for key, value in {**given, **plain(overrides)}.items() if value is not None}
        if checks.count("version", given.get("version", FORMAT_VERSION)) > FORMAT_VERSION:
            raise ValueError(f"This sweep has format version {given['version']}. Upgrade rl_lightning.")
        for key in given:
            if str(key).partition(".")[0] in SECTIONS:
                raise ValueError(f"In a sweep, {key} belongs under settings, or under grid if it varies.")
            checks.choice("Each key of a sweep", key, _KEYS)
        if not given.keys() & _WHAT_TO_TRAIN:
            raise ValueError(
                "This sweep says nothing of what to train. Give it a preset, settings or a grid."
            )
        self.preset, self.config = _text(given, "preset"), _text(given, "config")
        self.settings = _mapping("settings", given.get("settings", {}))
        self.axes = _axes(given.get("grid", {}), given.get("together", []))
        self.seeds = _seeds(given.get("seeds", 1))
        _refuse_too_many(len(self.seeds) * math.prod(map(len, self.axes)))
        default = Path("runs", "sweep" if file is None else Path(file).stem)
        self.folder = Path(_text(given, "folder") or default).expanduser()
        self.slots, self.cpus_per_run, self.gpus_per_run, self.runs_per_gpu = (
            checks.optional_count(name, given.get(name), least) for name, least in _COUNTS.items()
        )
        self.affinity = _text(given, "affinity")
        self.ray = checks.flag("ray", given.get("ray", False))
        if self.affinity and (
            rivals := [name for name in [*_COUNTS, "ray"] if given.get(name) and name != "slots"]
        ):
            raise ValueError(f"An affinity code says what each run gets. Leave out {rivals[0]}, or the code.")


def plain(value: Any) -> Any:
    """As YAML would have it, since each run is a process of its own."""
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, range):
        _refuse_too_many(len(value))
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if inspect.isclass(value) or inspect.isfunction(value):
        return _import_path(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(
        f"A sweep takes plain values, not {value!r}. Give an object as "
        "{'class_path': 'my_file.MyClass', 'init_args': {...}}."
    )


def _import_path(target: Any) -> str:
    module, name = target.__module__, target.__qualname__
    if module == "__main__" or getattr(sys.modules.get(module), name, None) is not target:
        raise ValueError(
            f"Each run of a sweep is a new process, which cannot import {name}. Define it at the top level "
            "of a file other than the script or notebook that starts the sweep."
        )
    is_public = module.startswith("rl_lightning.") and name in sys.modules["rl_lightning"].__all__
    return f"{'rl_lightning' if is_public else module}.{name}"


def _text(given: dict[str, Any], key: str) -> str | None:
    if isinstance(value := given.get(key), list | dict):
        mend = " To vary it, put it under grid." * (key == "preset")
        raise ValueError(f"{key} must be one name, not {value!r}.{mend}")
    return None if value is None else str(value)


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if not (isinstance(value, dict) and all(isinstance(key, str) and key for key in value)):
        raise ValueError(f"{name} must hold lines such as `model.gamma: ...`, not {value!r}.")
    return value


def _axes(grid: Any, together: Any) -> list[Axis]:
    groups = [{key: values} for key, values in _columns("grid", grid).items()]
    groups += [
        _columns("together", group) for group in (together if isinstance(together, list) else [together])
    ]
    keys = [key for group in groups for key in group]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"The sweep varies {twice[0]} twice. Keep it in one place.")
    axes = []
    for group in filter(None, groups):
        if len({len(values) for values in group.values()}) > 1:
            lengths = " and ".join(f"{key} has {len(values)}" for key, values in group.items())
            raise ValueError(f"Values that move together need lists of one length, but {lengths}.")
        axes.append([dict(zip(group, row, strict=True)) for row in zip(*group.values(), strict=True)])
        _refuse_repeats(" with ".join(group), [[*choice.values()] for choice in axes[-1]])
    return axes


def _columns(name: str, group: Any, prefix: str = "") -> dict[str, list[Any]]:
    """Nested keys and dotted keys are the same thing."""
    columns: dict[str, list[Any]] = {}
    for part, values in _mapping(name, group).items():
        key = f"{prefix}.{part}".lstrip(".").replace(".init_args", "").removesuffix(".class_path")
        found = _columns(name, values, key) if isinstance(values, dict) and values else {key: values}
        if key in found and not (isinstance(values, list) and values):
            raise ValueError(f"Under {name}, {key} needs a list of values such as [1, 2], not {values!r}.")
        if twice := found.keys() & columns.keys():
            raise ValueError(f"The sweep varies {min(twice)} twice. Keep it in one place.")
        columns |= found
    return columns


def _seeds(seeds: Any) -> list[int]:
    if not isinstance(seeds, list) or not seeds:
        _refuse_too_many(count := checks.count("seeds, unless it is a list,", seeds))
        return list(range(count))
    seeds = [checks.count("Each seed", seed, 0) for seed in seeds]
    if max(seeds) >= 2**32:
        raise ValueError(f"A seed must be below 2**32, not {max(seeds)}.")
    _refuse_repeats("seeds", [[seed] for seed in seeds])
    return seeds


def _refuse_repeats(name: str, rows: list[list[Any]]) -> None:
    seen = set()
    for row in rows:
        text = ", ".join(
            repr(int(each) if isinstance(each, float) and each.is_integer() else each) for each in row
        )
        if text in seen:
            raise ValueError(f"{name} has {text} twice, which would be the same runs again. Keep one.")
        seen.add(text)


def _refuse_too_many(count: int) -> None:
    if count > MOST_RUNS:
        raise ValueError(f"This sweep has {count:,} runs, and the most is {MOST_RUNS:,}. Vary less at once.")
