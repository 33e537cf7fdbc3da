"""A CSV file of numbers, as programs write it and as people save it again."""

import codecs
import csv
import functools
import io
import math
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from rl_lightning.core.configs import as_number

_DELIMITERS = ",;\t|"
_NO_VALUE = {"", "inf", "infinity", "nan", "none", "null", "na", "n/a", "#n/a"}
_DECIMAL_COMMA = re.compile(r"[-+]?\d+([.\s]\d{3})*,\d+([eE][-+]?\d+)?")
_DECIMAL_POINT = re.compile(r"[-+]?\d*([,\s]\d{3})*\.\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?P<mark>[,.\s])\d{3}((?P=mark)\d{3})*")


def folded(name: str) -> str:
    """The same for `env_steps` and `Env Steps`."""
    return re.sub(r"[\s_]+", "_", name.casefold())


def matching(name: str, names: Iterable[str]) -> list[str]:
    """Letter case counts only where it tells names apart."""
    alike = [each for each in names if folded(each) == folded(name)]
    return [each for each in alike if each == name] or alike


class Sheet:
    """A column is parsed when it is first asked for, so a column of text troubles nobody.

    Args:
        is_header: tells it from the rows above it, by its `folded` cells.
    """

    def __init__(self, path: Path, is_header: Callable[[Collection[str]], bool]) -> None:
        self.path = path
        content = path.read_bytes()
        encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        text = content.decode(encoding, errors="replace")
        self.is_blank = not text.strip()
        self.names: list[str] = []
        """Empty if there is no header."""
        self.preamble = ""
        """What stands above the header."""
        self._rows: list[tuple[int, list[str]]] = []
        for delimiter in _DELIMITERS:
            rows = self._split(text, delimiter)
            start = next((at for at, row in enumerate(rows) if is_header({*map(folded, row[1])})), None)
            if start is not None:
                self.preamble = "\n".join(delimiter.join(cells) for _, cells in rows[:start])
                self.names = rows[start][1]
                # A log that was appended to repeats its header.
                self._rows = [row for row in rows[start + 1 :] if not is_header({*map(folded, row[1])})]
                break
        # A kill leaves the last row cut short, perhaps in the middle of a number.
        if self._rows and not text.endswith(("\n", "\r")) and len(self._rows[-1][1]) < len(self.names):
            self._rows.pop()

    def numbers(self, name: str, *, are_counts: bool = False, are_needed: bool = False) -> list[float]:
        """With NaN where a cell has no value, unless all `are_needed`."""
        if len(found := matching(name, self.names)) > 1:
            raise ValueError(
                f"{self.path} has {len(found)} columns that could be {name}. Rename or drop one."
            )
        index, values = self.names.index(found[0]), []
        for line, cells in self._rows:
            if any(cells[len(self.names) :]):
                raise ValueError(f"{self.path}, line {line}, has more values than the header has names.")
            text = cells[index] if index < len(cells) else ""
            number = self._number(text, are_counts)
            if number is None or (are_needed and math.isnan(number)):
                raise ValueError(
                    f"{self.path}, line {line}, has {text!r} for {found[0]}. Write numbers as 1234.5 or 1e6, "
                    "with a decimal point and no thousands separator."
                )
            values.append(number)
        return values

    def _split(self, text: str, delimiter: str) -> list[tuple[int, list[str]]]:
        """The rows that are not empty, with their line numbers."""
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise ValueError(f"{self.path}, line {reader.line_num}, is not CSV: {error}.") from None
        return [row for row in rows if any(row[1])]

    def _number(self, text: str, is_count: bool) -> float | None:
        """None if it is no number, or could be either of two."""
        if text.lower().lstrip("+-") in _NO_VALUE:
            return math.nan
        text = text.replace("\N{MINUS SIGN}", "-")
        point = "," if self._has_decimal_commas else "."
        whole, has_fraction, fraction = text.partition(point)
        if is_count and has_fraction and _THOUSANDS.fullmatch(text):
            return None
        if grouped := _THOUSANDS.fullmatch(whole):
            mark = grouped["mark"]
            if not (is_count or has_fraction or mark.isspace() or whole.count(mark) > 1):
                return None
            whole = whole.replace(mark, "")
        return None if "." in whole else as_number(f"{whole}.{fraction}" if has_fraction else whole)

    @functools.cached_property
    def _has_decimal_commas(self) -> bool:
        """Whether a cell shows it, as 1,5 does and 1,500 does not, and none shows the opposite."""
        telling = [cell for _, cells in self._rows for cell in cells if not _THOUSANDS.fullmatch(cell)]
        return any(map(_DECIMAL_COMMA.fullmatch, telling)) and not any(map(_DECIMAL_POINT.fullmatch, telling))
