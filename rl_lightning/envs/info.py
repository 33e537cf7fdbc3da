"""Totals of the numbers in envs' `info`."""

from collections import defaultdict
from typing import Any

import numpy as np

_NUMBERS = {bool, int, float, np.bool_, *(np.dtype(code).type for code in "bhilqBHILQefd")}
_MOST_PENDING = 256


class InfoTotals:
    """Sums each numeric key, and the same for episodes' last steps under `final/`.

    Infos are set aside and summed by the column: looking at each value as it comes costs more than acting.
    """

    def __init__(self) -> None:
        self._pending: defaultdict[tuple[Any, ...], list[tuple[Any, ...]]] = defaultdict(list)
        self._totals: dict[str, list[float]] = {}

    def add(self, info: dict[Any, Any]) -> None:
        rows = self._pending[tuple(info)]
        rows.append(tuple(info.values()))
        if len(rows) == _MOST_PENDING:  # They may hold large arrays.
            self._sum_pending()

    def add_final(self, info: dict[Any, Any]) -> None:
        self.add({f"final/{key}": value for key, value in info.items()})

    def take(self) -> dict[str, list[float]]:
        """The sum and the count of each key's finite values since the last call."""
        self._sum_pending()
        totals, self._totals = self._totals, {}
        return totals

    def _sum_pending(self) -> None:
        for keys, rows in self._pending.items():
            for key, column in zip(keys, zip(*rows, strict=True), strict=True):
                values: Any = column
                if not _NUMBERS.issuperset(map(type, column)):
                    values = [value for value in column if type(value) in _NUMBERS]
                values = np.array(values, np.float64)
                if len(values := values[np.isfinite(values)]):
                    entry = self._totals.setdefault(str(key), [0.0, 0])
                    entry[0] += float(values.sum())
                    entry[1] += len(values)
        self._pending.clear()
