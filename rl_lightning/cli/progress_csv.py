"""`progress.csv`: one row per logged env step, one column per metric."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_lightning.fitting.checkpoints import replacing
from rl_lightning.fitting.lightning import pl

_STEP = "env_steps"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class ProgressCSV(pl.loggers.Logger):
    """Every row is on disk at once. Metrics that arrive at the same step share a row."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "progress.csv"
        self._columns: list[str] = []
        self._row: dict[str, Any] = {}
        self._row_start = 0

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return self._path.parent.name

    @property
    def save_dir(self) -> str:
        return str(self._path.parent)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The run's config.yaml has them."""

    @pl.utilities.rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        step = self._row.get(_STEP, 0) if step is None else int(step)
        # A name can come from an env's info, and a spreadsheet would run one that looks like a formula.
        values = {
            "'" * name.startswith(_FORMULA_STARTS) + name: float(value) for name, value in metrics.items()
        }
        if self._row and step != self._row[_STEP]:
            self._row, self._row_start = {}, self._path.stat().st_size
        self._row |= {_STEP: step, **values}
        if new := [name for name in self._row if name not in self._columns]:
            self._add_columns(new)
        with self._path.open("r+", newline="", encoding="utf-8") as file:
            file.seek(self._row_start)
            csv.DictWriter(file, self._columns).writerow(self._row)
            file.truncate()

    def _add_columns(self, names: list[str]) -> None:
        """Write the file again, wider, up to the current row."""
        earlier = self._path.read_bytes()[: self._row_start].decode() if self._columns else ""
        self._columns += names
        with replacing(self._path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(csv.DictReader(earlier.splitlines(keepends=True)))
        self._row_start = self._path.stat().st_size
