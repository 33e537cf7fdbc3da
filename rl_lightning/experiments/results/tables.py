"""Final scores, as text, CSV, Markdown or LaTeX."""

import csv
import io
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rl_lightning.core import checks
from rl_lightning.core.files import replacing
from rl_lightning.experiments.results.series import Member, Series
from rl_lightning.experiments.results.statistics import estimate

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
SUFFIXES = [".csv", ".md", ".tex", ".txt"]
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}


class Row(NamedTuple):
    env: str
    group: str
    runs: int
    steps: int
    score: float
    """The interquartile mean of the runs' last values. NaN if none has any."""
    low: float
    high: float
    incomplete: str


class Table:
    """Iterates over its rows."""

    def __init__(self, every: list[Series], quantity: str) -> None:
        self._rows = [_summarise(series) for series in every]
        self._quantity = quantity
        self._notes = [_note(each) for series in every for each in series.members if each.trouble]

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([*lines, *[""] * bool(self._notes), *self._notes])

    def _repr_markdown_(self) -> str:
        def escaped(text: str) -> str:
            return re.sub(r"[\\`*_|<>$&\[\]]", r"\\\g<0>", text)

        header, *rows = ([escaped(cell) for cell in row] for row in self._cells())
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        return "\n".join([*lines, *(f"\n{escaped(note)}" for note in self._notes)])

    def save(self, path: str | os.PathLike[str]) -> None:
        """In the format of its suffix: .csv, .md, .tex (with booktabs) or .txt."""
        path = Path(path).expanduser()
        writers = dict(
            zip(SUFFIXES, (self._csv, self._repr_markdown_, self._latex, self.__repr__), strict=True)
        )
        text = writers[checks.choice("A table's suffix", path.suffix.lower(), SUFFIXES)]()
        with replacing(path) as partial:
            partial.write_text(text + "\n", encoding="utf-8")

    def _cells(self) -> list[list[str]]:
        header = [
            "Env",
            "Group",
            "Runs",
            "Env steps",
            f"{self._quantity} (IQM)",
            "95% interval",
            "Incomplete",
        ]
        rows = [
            [
                *(" ".join(text.splitlines()) for text in (row.env, row.group)),
                str(row.runs),
                f"{row.steps:,}",
                _rounded(row.score),
                "" if math.isnan(row.low) else f"{_rounded(row.low)} to {_rounded(row.high)}",
                row.incomplete,
            ]
            for row in self._rows
        ]
        used = [index for index in range(len(header)) if any(row[index] for row in rows)]
        return [[row[index] for index in used] for row in (header, *rows)]

    def _csv(self) -> str:
        def as_cell(value: Any) -> str | float:
            if isinstance(value, str):  # A spreadsheet would run a label that looks like a formula.
                return "'" * value.startswith(FORMULA_STARTS) + value
            return "" if math.isnan(value) else value

        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([Row._fields, *(map(as_cell, row) for row in self)])
        return text.getvalue().removesuffix("\n")

    def _latex(self) -> str:
        def line(row: list[str]) -> str:
            pattern = r"[\\~^<>|\[\]&%$#_{}]"
            cells = (
                re.sub(pattern, lambda match: _LATEX.get(match[0], f"\\{match[0]}"), cell) for cell in row
            )
            return " & ".join(cells) + r" \\"

        header, *rows = self._cells()
        columns = "".join("l" if name in ("Env", "Group", "Incomplete") else "r" for name in header)
        start = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(header), r"\midrule"]
        return "\n".join([*start, *map(line, rows), r"\bottomrule", r"\end{tabular}"])


def _summarise(series: Series) -> Row:
    curves, scores = series.curves, [math.nan] * 3
    if curves:
        scores = [float(part[0]) for part in estimate(np.array([[curve.values[-1] for curve in curves]]))]
    score, low, high = scores if len(curves) > 1 else (scores[0], math.nan, math.nan)
    steps = int(max((curve.steps[-1] for curve in curves), default=0))
    return Row(series.env, series.label, len(series.members), steps, score, low, high, series.troubles())


def _rounded(value: float) -> str:
    return "none" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _note(member: Member) -> str:
    steps = member.curve.steps
    counted = f"its value at step {steps[-1]:,.0f} counts" if len(steps) else "it has no value to count"
    cause = f" ({member.run.error})" if member.run.error else ""
    return f"{member.run.path}: {member.trouble}{cause}; {counted}."
