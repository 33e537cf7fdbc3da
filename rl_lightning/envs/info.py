"""Totals of the numbers in envs' `info`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_NUMBERS = {bool, int, float, np.bool_, *(np.dtype(code).type for code in "bhilqBHILQefd")}
_MOST_PENDING = 256
_DEEPEST = 6
_NOT_MEASUREMENTS = ("episode", "action_mask", "final_obs", "final_observation", "terminal_observation")


class InfoTotals:
    """Sums each numeric key, nested ones as `outer/inner`, and those of episodes' last steps under `final/`.

    Infos are set aside and summed by the column: looking at each value as it comes costs more than acting.
    """

    def __init__(self) -> None:
        self._pending: defaultdict[tuple[Any, ...], list[tuple[Any, ...]]] = defaultdict(list)
        self._totals: dict[str, list[float]] = {}

    def add(self, info: dict[Any, Any]) -> None:
        rows = self._pending[tuple(info)]
        if not rows:
            # An env may go on editing a nested dict, so those are read at once, and never set aside.
            if any(isinstance(value, dict) for value in info.values()):
                return self.add(dict(_numbers_in(info)))
            if len(self._pending) > _MOST_PENDING:
                self._sum_pending()
                return self.add(info)
        rows.append(tuple(info.values()))
        if len(rows) == _MOST_PENDING:  # They may hold large arrays.
            self._sum_pending()

    def add_final(self, info: dict[Any, Any]) -> None:
        if info:
            self.add(dict(_numbers_in(info, "final/")))

    def take(self) -> dict[str, list[float]]:
        """The sum and the count of each key's finite values since the last call."""
        if self._pending:
            self._sum_pending()
        totals, self._totals = self._totals, {}
        return totals

    def _sum_pending(self) -> None:
        for keys, rows in self._pending.items():
            for key, column in zip(keys, zip(*rows, strict=True), strict=False):
                if _NUMBERS.issuperset(map(type, column)):
                    self.add_column(str(key), column)
                    continue
                self.add_column(str(key), [value for value in column if type(value) in _NUMBERS])
                for nested in (value for value in column if isinstance(value, dict)):
                    for name, value in _numbers_in({key: nested}):
                        self.add_column(name, [value])
        self._pending.clear()

    def add_column(self, name: str, numbers: Any) -> None:
        values = np.array(numbers, np.float64)
        if len(values := values[np.isfinite(values)]):
            entry = self._totals.setdefault(name, [0.0, 0])
            entry[0] += float(values.sum())
            entry[1] += len(values)


def _numbers_in(info: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    for key, value in info.items():
        if type(value) in _NUMBERS:
            yield f"{prefix}{key}", value
        elif isinstance(value, dict) and depth < _DEEPEST and (depth or key not in _NOT_MEASUREMENTS):
            yield from _numbers_in(value, f"{prefix}{key}/", depth + 1)
