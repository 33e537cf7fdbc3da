"""Curves from the logs of this library, of Lightning's loggers, of Stable-Baselines3, rlpyt and rlkit."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rl_lightning.experiments.results.sheets import Sheet, folded, matching

EVENTS = "events.out.tfevents.*"
TABLES = ("progress.csv", "metrics.csv")
MONITOR = "monitor.csv"
_SB3 = "stable-baselines3"
_STEP_COLUMNS = {
    "env_steps": "rl_lightning",
    "time/total_timesteps": _SB3,
    "Diagnostics/CumSteps": "rlpyt",
    "CumSteps": "rlpyt",
    "expl/num steps total": "rlkit",
    "exploration/num steps total": "rlkit",
    "step": "rl_lightning",  # Of Lightning's CSVLogger, to which we give env steps.
}
_FOLDED_STEP_COLUMNS = {*map(folded, _STEP_COLUMNS)}
_RLPYT_RETURNS = ("ReturnAverage", "Return/Average")
_SB3_NAMES = {"rollout/ep_rew_mean": "train/return", "eval/mean_reward": "eval/return"}
_RLKIT_NAMES = {
    "eval/Average Returns": "eval/return",
    "evaluation/Average Returns": "eval/return",
    "expl/Average Returns": "train/return",
    "exploration/Average Returns": "train/return",
}
_MONITOR_COLUMNS = {"r", "l", "t"}


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


class Log:
    library = "rl_lightning"
    env: str | None = None

    def __init__(self, columns: Iterable[str] = ()) -> None:
        own = [name for name in columns if name]
        self._columns = {name: name for name in own}
        for theirs, ours in self._aliases(own).items():
            if (found := matching(theirs, own)) and not matching(ours, own):
                self._columns[ours] = found[0]
        self.names = list(self._columns)

    def curve(self, name: str) -> Curve:
        if len(found := matching(name, self._columns)) > 1:
            raise ValueError(f"The metric {name!r} could be {' or '.join(found)}. Spell it as one of them.")
        return _as_curve(self._points(self._columns[found[0]]) if found else [])

    def _points(self, column: str) -> Iterable[tuple[float, float]]:
        raise NotImplementedError

    def _aliases(self, columns: Sequence[str]) -> dict[str, str]:
        """Our names for other libraries' metrics."""
        # rlpyt has one name for both returns. Only its evaluating runners count what they play.
        evaluates = any(folded(name).endswith(("stepsineval", "trajsineval")) for name in columns)
        rlpyt = dict.fromkeys(_RLPYT_RETURNS, "eval/return" if evaluates else "train/return")
        return rlpyt | _RLKIT_NAMES | _SB3_NAMES


class TableLog(Log):
    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._step = next(name for name in _STEP_COLUMNS if matching(name, sheet.names))
        self.library = _STEP_COLUMNS[self._step]
        super().__init__(sheet.names)

    def _points(self, column: str) -> Iterable[tuple[float, float]]:
        return zip(self._sheet.numbers(self._step, are_counts=True), self._sheet.numbers(column), strict=True)


class MonitorLog(Log):
    """The episodes of Stable-Baselines3's `Monitor`: a file for each env, with returns, lengths and times."""

    library = _SB3

    def __init__(self, sheets: Sequence[Sheet]) -> None:
        self._sheets = sheets
        # The first line is JSON, which a spreadsheet splits and quotes.
        envs = (re.search(r"env_id\W+([\w/.:-]+)", sheet.preamble, re.IGNORECASE) for sheet in sheets)
        self.env = next((env[1] for env in envs if env and env[1] not in ("None", "null")), None)
        super().__init__(name for name in sheets[0].names if all(matching(name, s.names) for s in sheets))

    def _aliases(self, columns: Sequence[str]) -> dict[str, str]:
        return {"r": "train/return"}

    def _points(self, column: str) -> Iterable[tuple[float, float]]:
        episodes = [episode for sheet in self._sheets for episode in self._episodes(sheet, column)]
        _, lengths, values = np.reshape(sorted(episodes, key=lambda episode: episode[0]), (-1, 3)).T
        return zip(lengths.cumsum(), values, strict=True)

    def _episodes(self, sheet: Sheet, column: str) -> Iterable[tuple[float, float, float]]:
        """The time at which each ended, its length, and its value."""
        times = np.array(sheet.numbers("t", are_needed=True))
        lengths = sheet.numbers("l", are_counts=True, are_needed=True)
        gaps = np.diff(times, prepend=0)
        if (gaps < 0).sum() > max(2, len(gaps) / 4):
            raise ValueError(f"{sheet.path} is not in the order of its episodes. Sort it by t.")
        start = re.search(r"t_start\W+(\d+(\.\d+)?)", sheet.preamble, re.IGNORECASE)
        # The clock starts again where a run appends to the file.
        times = np.where(gaps < 0, times, gaps).cumsum() + (float(start[1]) if start else 0)
        return zip(times, lengths, sheet.numbers(column), strict=True)


class EventLog(Log):
    def __init__(self, folder: Path) -> None:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        self._scalars: dict[str, list[tuple[float, float]]] = {}
        for path in sorted(folder.glob(EVENTS)):
            for event in LegacyEventFileLoader(str(path)).Load():
                for value in event.summary.value:
                    if value.HasField("simple_value"):
                        self._scalars.setdefault(value.tag, []).append((event.step, value.simple_value))
        if _SB3_NAMES.keys() & self._scalars.keys():
            self.library = _SB3
        super().__init__(self._scalars)

    def _points(self, column: str) -> Iterable[tuple[float, float]]:
        return self._scalars[column]


def _as_curve(points: Iterable[tuple[float, float]]) -> Curve:
    """In the order of steps. Where a resumed run has logged a step twice, the later value holds."""
    known = {step: value for step, value in points if math.isfinite(step) and math.isfinite(value)}
    steps, values = np.array(sorted(known.items()), np.float64).reshape(-1, 2).T
    return Curve(steps, values)


def open_log(path: Path) -> Log:
    """Of a CSV file or a run's folder."""
    if path.is_file():
        return open_tables([path])
    names = [each.name for each in path.iterdir() if each.is_file()]
    if tables := [name for table in TABLES for name in matching(table, names)]:
        return open_tables([path / tables[0]])
    return EventLog(path) if any(path.glob(EVENTS)) else Log()


def open_tables(paths: Sequence[Path]) -> Log:
    """Of one CSV file, or of the monitor files of one run's envs."""
    # A blank one is of a run that died before its first row.
    sheets = [sheet for path in paths if not (sheet := Sheet(path, _is_header)).is_blank]
    others = [sheet for sheet in sheets if not {*map(folded, sheet.names)} >= _MONITOR_COLUMNS]
    if not others:
        return MonitorLog(sheets) if sheets else Log()
    if len(sheets) == 1 and others[0].names:
        return TableLog(others[0])
    raise ValueError(
        f"{others[0].path} has no column of env steps. Name it one of: {', '.join(_STEP_COLUMNS)}. "
        "A monitor file needs r, l and t."
    )


def _is_header(cells: Collection[str]) -> bool:
    return not _FOLDED_STEP_COLUMNS.isdisjoint(cells) or _MONITOR_COLUMNS.issubset(cells)
