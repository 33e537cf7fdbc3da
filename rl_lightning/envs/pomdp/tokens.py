"""The tokens of a `.pomdp` file, each with its line."""

import codecs
import math
import re
from pathlib import Path

_WORD = re.compile(r":|[^\s:]+")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_HEADINGS = ("discount", "values", "states", "actions", "observations", "start", "T", "O", "R")


def is_number(word: str) -> bool:
    return bool(_NUMBER.fullmatch(word))


def is_whole(word: str) -> bool:
    return word.isascii() and word.isdigit() and len(word) < 100


class Tokens:
    def __init__(self, path: Path) -> None:
        raw = path.read_bytes()
        is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if is_wide else "utf-8-sig", "replace").rstrip("\x1a")
        self._path = path
        self._tokens: list[str] = []
        self._lines: list[int] = []
        for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
            found = _WORD.findall(line.partition("#")[0])
            self._tokens += found
            self._lines += [number] * len(found)
        self._place = 0

    @property
    def line(self) -> int:
        """That of the word taken last."""
        return self._lines[self._place - 1] if self._place else 1

    def error(self, problem: str, line: int | None = None) -> ValueError:
        return ValueError(f"{self._path}, line {line or self.line}: {problem}")

    def peek(self, ahead: int = 0) -> str:
        """Empty at the end of the file."""
        return self._tokens[self._place + ahead] if self._place + ahead < len(self._tokens) else ""

    def take(self, wanted: str) -> str:
        if not (word := self.peek()):
            raise self.error(f"the file ends where {wanted} should follow.")
        self._place += 1
        return word

    def skip(self, word: str) -> bool:
        is_next = self.peek() == word
        self._place += is_next
        return is_next

    def at_heading(self) -> bool:
        """Or at the end of the file."""
        word, following = self.peek(), self.peek(1)
        is_start = word == "start" and following in ("include", "exclude")
        return not word or is_start or (word in _HEADINGS and following == ":")

    def until_heading(self) -> list[str]:
        tokens = []
        while not self.at_heading():
            tokens.append(self.take("a word"))
            if tokens[-1] == ":":
                raise self.error(
                    f"{' '.join(tokens[-2:])!r} is no heading. Those are {', '.join(_HEADINGS)}."
                )
        return tokens

    def numbers(self, count: int, what: str, are_chances: bool) -> tuple[list[float], list[int]]:
        """And the line of each."""
        numbers: list[float] = []
        while len(numbers) < count:
            if self.at_heading():
                raise self.error(
                    f"{what} needs {count:,} number{'s' * (count > 1)}, but has {len(numbers):,}."
                )
            if not is_number(word := self.take("a number")) or not math.fabs(number := float(word)) < 3e38:
                raise self.error(f"{what} needs a finite number here, not {word!r}.")
            if are_chances and not 0 <= number <= 1:
                raise self.error(f"{word} is no probability. It must be from 0 to 1.")
            numbers.append(number)
        if is_number(self.peek()):
            self.take("a number")
            raise self.error(f"{what} needs {count:,} number{'s' * (count > 1)}, but has more.")
        return numbers, self._lines[self._place - count : self._place]
