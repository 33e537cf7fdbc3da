"""Argument checks whose errors name the argument and what it takes."""

import difflib
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

Count = int | float
"""A whole number, which may be written as a float such as `1e6`."""

Option = TypeVar("Option")


def _as_float(value: Any) -> float:
    """NaN for whatever is not a number, so that it fails every range check."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan


def count(name: str, value: Any, minimum: int = 1, maximum: float = math.inf) -> int:
    parsed = _as_float(value)
    if not (parsed.is_integer() and minimum <= parsed <= maximum):
        bounds = f"from {minimum} to {maximum:g}" if math.isfinite(maximum) else f"of at least {minimum}"
        raise ValueError(f"{name} must be a whole number {bounds}, not {value!r}.")
    return value if isinstance(value, int) else int(parsed)


def optional_count(name: str, value: Any, minimum: int = 1) -> int | None:
    return None if value is None else count(name, value, minimum)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    parsed = _as_float(value)
    if not (math.isfinite(parsed) and low <= parsed <= high):
        bounds = f" of at least {low:g}" if math.isfinite(low) else ""
        if math.isfinite(high):
            bounds = f" from {low:g} to {high:g}"
        raise ValueError(f"{name} must be a finite number{bounds}, not {value!r}.")
    return parsed


def number_or_auto(name: str, value: Any, low: float = -math.inf) -> float | None:
    """None stands for "auto"."""
    return None if value is None or value == "auto" else number(f"{name}, if not 'auto',", value, low)


def optional_positive(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if not 0 < _as_float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, or None to turn it off, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def memory_size(name: str, value: Any) -> int:
    """The size of an LSTM, or 0 for none."""
    return 64 * value if isinstance(value, bool) else count(name, value, 0)


def sizes(name: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise ValueError(f"{name} must be a list of layer widths such as [64, 64], not {value!r}.")
    return tuple(count(f"Each of {name}", size) for size in value)


def choice(name: str, value: Option, options: Sequence[Option]) -> Option:
    if value not in options:
        listed = ", ".join(map(repr, options))
        raise ValueError(f"{name} must be one of {listed}, not {value!r}.{suggestion(value, options)}")
    return value


def suggestion(word: object, options: Iterable[object]) -> str:
    """A sentence that names the nearest option, or nothing if none is near."""
    spelt = {str(option).casefold(): str(option) for option in options}
    nearest = difflib.get_close_matches(str(word).casefold(), spelt, n=1)
    return f" Did you mean {spelt[nearest[0]]!r}?" if nearest else ""
