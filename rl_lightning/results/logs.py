"""Curves from the logs of this library, of Lightning's loggers, of rlpyt and of rlkit."""

import codecs
import csv
import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rl_lightning.core.configs import as_number

EVENTS = "events.out.tfevents.*"
_STEP_COLUMNS = {
    "env_steps": "rl_lightning",
    "Diagnostics/CumSteps": "rlpyt",
    "CumSteps": "rlpyt",
    "expl/num steps total": "rlkit",
    "exploration/num steps total": "rlkit",
    "step": "rl_lightning",  # Of Lightning's CSVLogger, to which we give env steps.
}
_RLPYT_RETURNS = ("ReturnAverage", "Return/Average")
_RLKIT_RETURNS = {
    "eval/Average Returns": "eval/return",
    "evaluation/Average Returns": "eval/return",
    "expl/Average Returns": "train/return",
    "exploration/Average Returns": "train/return",
}
_NO_VALUE = {"", "nan", "none", "null", "na", "n/a", "#n/a"}


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


class Log:
    """A column is parsed when it is first asked for, so a column of text troubles nobody."""

    library = "rl_lightning"
    names: Sequence[str] = ()

    def curve(self, name: str) -> Curve:
        return _as_curve([])


class TableLog(Log):
    def __init__(self, path: Path) -> None:
        self._path = path
        content = path.read_bytes()
        encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        text = content.decode(encoding, errors="replace")
        self._rows: list[tuple[int, list[str]]] = []
        self._columns: dict[str, int] = {}
        if not text.strip():  # The run died before its first row.
            return
        header, *self._rows = self._split(text)
        self._width = len(header[1])
        # A kill leaves the last row cut short, perhaps in the middle of a number.
        if self._rows and not text.endswith(("\n", "\r")) and len(self._rows[-1][1]) < self._width:
            self._rows.pop()
        self._columns = {name: index for index, name in enumerate(header[1]) if name}
        self._step = next(name for name in _STEP_COLUMNS if name in self._columns)
        self.library = _STEP_COLUMNS[self._step]
        self._columns |= {ours: self._columns[theirs] for theirs, ours in self._aliases().items()}
        self.names = list(self._columns)

    def curve(self, name: str) -> Curve:
        if name not in self._columns:
            return _as_curve([])
        header = self._step
        rows = [row for row in self._rows if header not in row[1]]  # A log that was appended to repeats it.
        return _as_curve((self._cell(*row, self._step), self._cell(*row, name)) for row in rows)

    def _split(self, text: str) -> list[tuple[int, list[str]]]:
        """The numbered rows from the header on."""
        for self._delimiter in ",;\t":
            reader = csv.reader(
                io.StringIO(text, newline=""), delimiter=self._delimiter, skipinitialspace=True
            )
            try:
                rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
            except csv.Error as error:
                raise ValueError(f"{self._path}, line {reader.line_num}, is not CSV: {error}.") from None
            for start, (_, cells) in enumerate(rows):
                if _STEP_COLUMNS.keys() & cells:
                    return [row for row in rows[start:] if any(row[1])]
        raise ValueError(
            f"{self._path} has no column of env steps. Name it one of: {', '.join(_STEP_COLUMNS)}."
        )

    def _aliases(self) -> dict[str, str]:
        # rlpyt has one name for both returns. Only its evaluating runners count what they play.
        evaluates = any(name.endswith(("StepsInEval", "TrajsInEval")) for name in self._columns)
        aliases = dict.fromkeys(_RLPYT_RETURNS, "eval/return" if evaluates else "train/return")
        return {
            theirs: ours for theirs, ours in (aliases | _RLKIT_RETURNS).items() if theirs in self._columns
        }

    def _cell(self, line: int, cells: list[str], name: str) -> float:
        if any(cells[self._width :]):
            raise ValueError(f"{self._path}, line {line}, has more values than the header has names.")
        text = cells[self._columns[name]] if self._columns[name] < len(cells) else ""
        if text.lower().lstrip("+-") in ("inf", *_NO_VALUE):
            return math.nan
        if (number := as_number(text)) is None:
            raise ValueError(
                f"{self._path}, line {line}, has {text!r} for {name}. Write numbers as 1234.5 or 1e6, "
                "with a decimal point and no thousands separator."
            )
        return number


class EventLog(Log):
    def __init__(self, folder: Path) -> None:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        self._points: dict[str, list[tuple[float, float]]] = {}
        for path in sorted(folder.glob(EVENTS)):
            for event in LegacyEventFileLoader(str(path)).Load():
                for value in event.summary.value:
                    if value.HasField("simple_value"):
                        self._points.setdefault(value.tag, []).append((event.step, value.simple_value))
        self.names = list(self._points)

    def curve(self, name: str) -> Curve:
        return _as_curve(self._points.get(name, []))


def _as_curve(points: Iterable[tuple[float, float]]) -> Curve:
    """In the order of steps. Where a resumed run has logged a step twice, the later value holds."""
    known = {step: value for step, value in points if math.isfinite(step) and math.isfinite(value)}
    steps, values = np.array(sorted(known.items()), np.float64).reshape(-1, 2).T
    return Curve(steps, values)


def open_log(path: Path) -> Log:
    """Of a CSV file or a run's folder."""
    for table in (path, path / "progress.csv", path / "metrics.csv"):
        if table.is_file():
            return TableLog(table)
    return EventLog(path) if any(path.glob(EVENTS)) else Log()
