"""Settings that change over a run."""

import math
from collections.abc import Callable

from rl_lightning.core import checks

ScheduleLike = float | str | Callable[[float], float]
"""A number, `"linear:START:END"`, or a function of the share of the run that remains (1 down to 0)."""


class Schedule:
    """A setting as a function of the share of the run that remains."""

    def __init__(self, name: str, setting: ScheduleLike, low: float = 0, high: float = math.inf) -> None:
        self.name, self.setting, self._bounds = name, setting, (low, high)
        self._function = setting if callable(setting) else None
        self._start = self._end = 0.0
        if self._function is None:
            ends = self._split(setting) if isinstance(setting, str) else [setting, setting]
            self._start, self._end = (checks.number(name, end, low, high) for end in ends)
        self.is_constant = self._function is None and self._start == self._end

    def __call__(self, remaining: float) -> float:
        if self._function is None:
            return self._end + (self._start - self._end) * remaining
        return checks.number(f"{self.name}({remaining:g})", self._function(remaining), *self._bounds)

    def require_horizon(self, horizon: int | None) -> None:
        if horizon is None and not self.is_constant:
            raise ValueError(f"To anneal {self.name}, the run's length must be known. Set total_steps.")

    def _split(self, text: str) -> list[str]:
        kind, *ends = (part.strip() for part in text.split(":"))
        if kind == "linear" and len(ends) == 2:
            return ends
        try:
            float(text)
        except ValueError:
            raise ValueError(
                f"{self.name} must be a number, a schedule such as 'linear:3e-4:0', or a function of "
                f"the share of the run that remains, not {text!r}."
            ) from None
        return [text, text]


def number_or_schedule(
    name: str, value: ScheduleLike, low: float = 0, high: float = math.inf
) -> float | Schedule:
    schedule = Schedule(name, value, low, high)
    return schedule(1.0) if schedule.is_constant else schedule
