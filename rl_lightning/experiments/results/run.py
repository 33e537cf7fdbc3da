"""One run on disk, and finding runs."""

import contextlib
import fnmatch
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_lightning.core import configs
from rl_lightning.experiments import run_config
from rl_lightning.experiments.results import records
from rl_lightning.experiments.results.logs import EVENTS, MONITOR, TABLES, Curve, Log, open_log, open_tables
from rl_lightning.experiments.results.sheets import matching

_SEED_KEYS = ("seed_everything", "data.seed", "seed", "run_ID")
_ENV_KEYS = ("data.env", "env.id", "env.game", "env_name", "env_id", "env")
# As this library, Lightning, rlpyt and rlkit name the folder of one repeat.
_REPEAT = re.compile(r"(seed|run|version|s)?[-_= ]?\d+|.*--s-\d+", re.IGNORECASE)
_SEED_SUFFIX = re.compile(r"[-_, ]+(seed|run)[-_= ]?\d+$", re.IGNORECASE)
_LOG_SUFFIX = re.compile(r"(^|[._-])monitor\.csv$|^metrics\.csv$|\.\w+$", re.IGNORECASE)
_ENV_NUMBER = re.compile(r"\d+(?=\.monitor\.csv$)", re.IGNORECASE)


class Run:
    """
    Attributes:
        path: its folder, or the CSV file that it was read from.
        settings: by dotted name, such as `model.gamma`.
        variant: the settings that a sweep varied.
        seed: None if it is not recorded.
        state: "finished", "running", "stopped", "failed", or "unknown" for a log with no status.
        error: why it failed.
        config_version: the format of its `config.yaml`, or None if this library wrote none.
    """

    def __init__(self, path: Path, source: Path | None = None, log: Log | None = None) -> None:
        self.path = path
        self._source = source
        self._log = log or open_log(path)
        folder = path if path.is_dir() else path.parent
        status, swept = (records.read_status(folder), records.read(folder / records.VARIANT))
        self.state: str = status.get("state", "stopped" if swept else "unknown")
        self.error: str | None = status.get("error")
        self.variant: dict[str, Any] = swept.get("variant", {})
        asked = run_config.settings_in(swept.get("config", {}), folder / records.VARIANT)
        self._asked = configs.flatten(asked) | self.variant
        self.config_version, stored = _read_settings(folder)
        self.settings = self._asked | stored | self.variant
        seeds = (self.settings.get(key) for key in _SEED_KEYS)
        self.seed: int | None = next((seed for seed in seeds if type(seed) is int), None)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self.state})"

    @property
    def metrics(self) -> list[str]:
        return list(self._log.names)

    def has(self, metric: str) -> bool:
        """Whether it has logged the metric, in any letter case."""
        return bool(matching(metric, self._log.names))

    def curve(self, metric: str = "eval/return") -> Curve:
        """Arrays of `steps` and `values`, which are empty if the run never logged the metric."""
        return self._log.curve(metric)

    @property
    def env(self) -> str | None:
        envs = (self.settings.get(key) for key in _ENV_KEYS)
        return next((env for env in envs if isinstance(env, str)), self._log.env)

    def traits(self, later: "Run | None" = None) -> dict[str, Any]:
        """What may tell it from other experiments: its settings, its library and its folder.

        Args:
            later: a run of the same module, in whose terms to give settings of an earlier format.
        """
        place = self.path.absolute()
        if not self.settings:
            if place.is_file():
                place = place.parent / _LOG_SUFFIX.sub("", place.name)
            while _REPEAT.fullmatch(place.name):
                place = place.parent
            place = place.parent / _SEED_SUFFIX.sub("", place.name)
        origin = {"library": self._log.library, "folder": (self._source or "") if self.settings else place}
        # What a sweep asked for is the same for all seeds, even for one that failed before it was resolved.
        settings = self._asked or self.settings
        if later is not None and self.config_version == 1:
            added = (later._asked or later.settings).keys() - self.settings.keys()
            present = run_config.in_terms_of(self.settings, later.settings)
            settings = {key: value for key, value in present.items() if key in settings or key in added}
        return settings | origin


def _read_settings(folder: Path) -> tuple[int | None, dict[str, Any]]:
    """With the version of their format, if it is ours.

    Settings only name the curves, so a file that another program wrote and we cannot read is let be.
    """
    if (path := folder / "config.yaml").is_file() and (folder / records.STATUS).is_file():
        config = configs.read(path)
        return run_config.version_of(config, path), configs.flatten(run_config.settings_in(config, path))
    if (folder / records.VARIANT).is_file():
        return None, {}
    for name in ("config.yaml", "params.json", "variant.json", "hparams.yaml"):
        with contextlib.suppress(OSError, ValueError):
            path = folder / name
            settings = json.loads(path.read_bytes()) if name.endswith("json") else configs.read(path)
            if isinstance(settings, dict) and settings:
                return None, configs.flatten(settings, "model" if name == "hparams.yaml" else "")
    return None, {}


def find_runs(path: Path) -> Iterator[Run]:
    if path.is_file():
        yield Run(path.parent if path.name.lower() == "progress.csv" else path)
        return
    logged: set[Path] = set()
    for name, children, files in os.walk(path):
        place = Path(name)
        source = None if place == path else path.absolute()
        children[:] = sorted((name for name in children if not name.startswith(".")), key=natural_order)
        is_ours = {records.STATUS, "config.yaml"} <= {*files} or records.VARIANT in files
        if is_ours or {*TABLES} & {*map(str.lower, files)} or fnmatch.filter(files, EVENTS):
            logged.add(place)
            yield Run(place, source)
            if is_ours:
                children.clear()  # Further loggers write the same run into folders of their own.
        elif logged.isdisjoint(place.parents):  # Or its monitors would count as a second run.
            yield from _monitored_runs(place, files, source)


def _monitored_runs(folder: Path, files: list[str], source: Path | None) -> Iterator[Run]:
    """`make_vec_env` numbers the files of one run's envs. Any other monitor file is a run by itself."""
    names = sorted((name for name in files if name.lower().endswith(MONITOR)), key=natural_order)
    names = [name for name in names if not name.startswith(".")]
    if numbered := [folder / name for name in names if _ENV_NUMBER.match(name)]:
        yield Run(folder, source, open_tables(numbered))
    for name in names:
        if not _ENV_NUMBER.match(name):
            yield Run(folder / name, source)


def natural_order(text: str) -> list[Any]:
    """Puts `seed=2` before `seed=10`, and `1e-05` before `0.001`."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]
