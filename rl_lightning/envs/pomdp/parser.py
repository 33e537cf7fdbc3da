"""From a `.pomdp` file to its tables. A later entry overrides an earlier one, and what has none is 0."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rl_lightning.core import checks, memory
from rl_lightning.envs.pomdp.tokens import Tokens, is_number, is_whole

_AXES = {
    "T": ("actions", "states", "states"),
    "O": ("actions", "states", "observations"),
    "R": ("actions", "states", "states", "observations"),
}
_KINDS = ("states", "actions", "observations")
_TOLERANCE = 0.0101  # People write 0.33 three times.


class Tables(NamedTuple):
    start: np.ndarray
    transitions: np.ndarray
    """`[action, state, next state]`."""
    observations: np.ndarray
    """`[action, next state, observation]`."""
    rewards: np.ndarray
    """`[action, state, next state, observation]`. An axis that the file never tells apart takes no memory."""


class _Entry(NamedTuple):
    table: str
    place: tuple[int | slice, ...]
    value: np.ndarray | str
    lines: np.ndarray | int
    """Of each of its rows."""


def read_pomdp(path: Path) -> Tables:
    return _Reader(Tokens(path)).read()


class _Reader:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._sizes: dict[str, int] = {}
        self._names: dict[str, dict[str, int]] = {}
        self._entries: list[_Entry] = []
        self._start: tuple[str, list[str], int] = ("", ["uniform"], 1)
        self._sign = 1
        self._seen: dict[str, int] = {}

    def read(self) -> Tables:
        tokens = self._tokens
        while tokens.peek():
            if not tokens.at_heading():
                raise tokens.error(
                    f"{tokens.take('')!r} stands where a heading such as states: or T: should."
                )
            heading = tokens.take("a heading")
            manner = "" if tokens.peek() == ":" else tokens.take("include or exclude")
            if not tokens.skip(":"):
                raise tokens.error(f"{heading} {manner} needs a colon.")
            if heading in _AXES:
                self._entries.append(self._read_entry(heading))
            elif heading in self._seen:
                raise tokens.error(f"{heading} was given in line {self._seen[heading]} already.")
            else:
                self._seen[heading] = tokens.line
                self._read_setting(heading, manner, tokens.until_heading())
        self._require_sizes()
        return self._fill()

    def _require_sizes(self) -> None:
        if missing := [kind for kind in _KINDS if kind not in self._sizes]:
            raise self._tokens.error(f"{missing[0]}: must come first, with a count or with names.")

    def _read_setting(self, heading: str, manner: str, given: list[str]) -> None:
        line = self._seen[heading]
        if not given:
            raise self._tokens.error(f"{heading}: is empty.")
        if heading == "start":
            self._start = manner, given, line
        elif heading == "discount":
            if len(given) > 1 or not (is_number(given[0]) and 0 <= float(given[0]) <= 1):
                raise self._tokens.error(
                    f"discount: takes one number from 0 to 1, not {' '.join(given[:3])!r}."
                )
        elif heading == "values":
            if given not in (["reward"], ["rewards"], ["cost"], ["costs"]):
                raise self._tokens.error(f"values: is reward or cost, not {' '.join(given[:3])!r}.")
            self._sign = -1 if given[0].startswith("cost") else 1
        elif len(given) == 1 and is_number(given[0]):
            if not (is_whole(given[0]) and int(given[0])):
                raise self._tokens.error(f"{heading}: needs a whole number above 0, not {given[0]}.")
            self._sizes[heading], self._names[heading] = int(given[0]), {}
        else:
            names = self._names[heading] = {name: index for index, name in enumerate(given)}
            self._sizes[heading] = len(given)
            if wrong := [name for index, name in enumerate(given) if names[name] != index or name == "*"]:
                raise self._tokens.error(f"{heading}: cannot have {wrong[0]!r} twice, or '*' at all.", line)

    def _find(self, kind: str, word: str, line: int | None = None) -> int | slice:
        if word == "*":
            return slice(None)
        if word in self._names[kind]:
            return self._names[kind][word]
        if is_whole(word) and int(word) < self._sizes[kind]:
            return int(word)
        hint = checks.suggestion(word, self._names[kind])
        raise self._tokens.error(
            f"{word!r} is none of the {kind}, which are numbered 0 to {self._sizes[kind] - 1}.{hint}", line
        )

    def _read_entry(self, table: str) -> _Entry:
        self._require_sizes()
        tokens, axes = self._tokens, _AXES[table]
        index = [self._find(axes[0], tokens.take("an action"))]
        while tokens.skip(":") and len(index) < len(axes):  # Some put a colon before the number too.
            index.append(self._find(axes[len(index)], tokens.take(f"one of the {axes[len(index)]}")))
        shape = [self._sizes[kind] for kind in axes[len(index) :]]
        if len(shape) > 2:
            raise tokens.error("R: needs a state after the action.")
        shorthands = ["uniform"] if shape and table != "R" else []
        shorthands += ["identity"] * (table != "R" and len(shape) == 2 and shape[0] == shape[1])
        shorthands += ["reset"] * (table == "T" and len(shape) == 1)
        if tokens.peek() in shorthands:
            return _Entry(table, tuple(index), tokens.take("a word"), tokens.line)
        numbers, lines = tokens.numbers(math.prod(shape), f"this {table}: entry", are_chances=table != "R")
        rows = np.array(lines[:: shape[1]]) if len(shape) == 2 else lines[0]
        return _Entry(table, tuple(index), np.reshape(numbers, shape), rows)

    def _reward_shape(self) -> list[int]:
        shape = [1] * 4
        for entry in self._entries:
            for axis, kind in enumerate(_AXES["R"] if entry.table == "R" else ()):
                if axis >= len(entry.place) or isinstance(entry.place[axis], int):
                    shape[axis] = self._sizes[kind]
        return shape

    def _fill(self) -> Tables:
        shapes = {table: [self._sizes[kind] for kind in axes] for table, axes in _AXES.items()}
        stored = shapes | {"R": self._reward_shape()}
        # The env keeps running sums of the tables too.
        needed = 16 * sum(map(math.prod, stored.values()))
        if needed > (available := memory.available_bytes()):
            counts = ", ".join(f"{self._sizes[kind]:,} {kind}" for kind in _KINDS)
            raise self._tokens.error(
                f"tables for {counts} need {memory.show_bytes(needed)} of memory, but "
                f"{memory.show_bytes(available)} are available. Write the task as an env instead.",
                self._seen[max(_KINDS, key=self._sizes.__getitem__)],
            )
        start = self._start_chances()
        tables = {table: np.zeros(shape) for table, shape in stored.items()}
        lines = {table: np.zeros(shapes[table][:2], np.int64) for table in "TO"}
        for table, index, value, line in self._entries:
            if isinstance(value, np.ndarray):
                tables[table][index] = value
            elif value == "identity":
                tables[table][index] = 0
                np.einsum("...ii->...i", tables[table][index])[:] = 1
            else:
                tables[table][index] = start if value == "reset" else 1 / shapes[table][2]
            if table in lines:
                lines[table][index[:2]] = line
        for table in "TO":
            self._normalize(table, tables[table], lines[table])
        rewards = np.broadcast_to(self._sign * tables["R"], shapes["R"])
        return Tables(start, tables["T"], tables["O"], rewards)

    def _normalize(self, table: str, chances: np.ndarray, lines: np.ndarray) -> None:
        sums = chances.sum(-1)
        if len(wrong := np.argwhere(np.abs(sums - 1) > _TOLERANCE)):
            place = tuple(wrong[0])
            action, state = (
                list(self._names[kind])[at] if self._names[kind] else at
                for kind, at in zip(_AXES[table], place, strict=False)
            )
            problem = f"sums to {sums[place]:g}, not 1" if lines[place] else "is never given"
            raise self._tokens.error(f"the row {table}: {action} : {state} {problem}.", lines[place])
        chances /= sums[..., None]

    def _start_chances(self) -> np.ndarray:
        (manner, given, line), count = self._start, self._sizes["states"]
        chances = np.zeros(count)
        if given == ["uniform"] and "uniform" not in self._names["states"]:
            chances[:] = 1
        elif (
            not manner
            and all(map(is_number, given))
            and (len(given) > 1 or not is_whole(given[0]) or count == 1)
        ):
            if len(given) != count:
                raise self._tokens.error(f"start: needs {count:,} numbers, but has {len(given):,}.", line)
            chances[:] = [1] if given == ["0"] else list(map(float, given))
            if (chances < 0).any() or abs(chances.sum() - 1) > _TOLERANCE:
                raise self._tokens.error("start: must be probabilities that sum to 1.", line)
        else:
            for word in given:
                chances[self._find("states", word, line)] = 1
            chances = 1 - chances if manner == "exclude" else chances
            if not chances.any():
                raise self._tokens.error("start exclude: leaves no state.", line)
        return chances / chances.sum()
