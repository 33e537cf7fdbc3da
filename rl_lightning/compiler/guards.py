"""Facts about Python objects in a form that is quick to check again, and when that check can be skipped."""

from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from itertools import chain, repeat
from operator import is_
from typing import Any

from rl_lightning.compiler.purity import CONSTANTS

ABSENT: Any = object()
_period: ContextVar[object | None] = ContextVar("undisturbed", default=None)


class Guards:
    """Each method notes how one thing is now, under a `topic` by which `broken` names it later.

    Objects are compared by identity, in loops that stay out of the interpreter.
    """

    def __init__(self) -> None:
        self._items: tuple[list[Any], ...] = [], [], [], []
        self._fields: tuple[list[Any], ...] = [], [], [], []
        self._sizes: tuple[list[Any], ...] = [], [], []
        self._collections: list[tuple[Collection[Any], list[Any], Any]] = []
        self._filled: list[Collection[Any]] = []
        self._members: list[Any] = []
        self._measures: dict[Callable[[Any], Any], tuple[list[Any], ...]] = {}
        self.facts: list[Any] = []
        """Equal for two `Guards` of the same objects, if those hold the same objects and equal constants."""

    def item(self, holder: dict[Any, Any], key: Any, topic: Any) -> Any:
        value = dict.get(holder, key, ABSENT)
        _append(self._items, holder, key, value, topic)
        self.facts.append((id(holder), key, _token(value)))
        return value

    def field(self, holder: Any, name: str, topic: Any) -> Any:
        value = getattr(holder, name, ABSENT)
        _append(self._fields, holder, name, value, topic)
        self.facts.append((id(holder), name, _token(value)))
        return value

    def keys(self, holder: dict[Any, Any], topic: Any) -> None:
        """It stands in for a guard on each key that is absent, and so is no fact."""
        if not dict.__len__(holder):
            return self.size(dict.keys(holder) if type(holder) is not dict else holder, topic)
        self.measure(list, dict.keys(holder), topic)
        self.facts.pop()

    def size(self, holder: Collection[Any], topic: Any) -> None:
        """As `keys`, and quicker, for a holder that does not lose one as it gains another."""
        _append(self._sizes, holder, len(holder), topic)

    def members(self, collection: Collection[Any], topic: Any) -> list[Any]:
        members = list(collection)
        self.size(collection, topic)
        if members:
            self._collections.append((collection, members, topic))
            self._filled.append(collection)
            self._members += members
        self.facts.append([*map(_token, members)])
        return members

    def measure(self, function: Callable[[Any], Any], subject: Any, topic: Any) -> None:
        """What `function` gives is compared by equality."""
        value = function(subject)
        _append(self._measures.setdefault(function, ([], [], [])), subject, value, topic)
        self.facts.append(value)

    def hold(self) -> bool:
        dicts, keys, items, _ = self._items
        holders, names, fields, _ = self._fields
        if not (
            all(map(is_, map(dict.get, dicts, keys, repeat(ABSENT)), items))
            and all(map(is_, map(getattr, holders, names, repeat(ABSENT)), fields))
            and list(map(len, self._sizes[0])) == self._sizes[1]
            and all(map(is_, chain.from_iterable(self._filled), self._members))
        ):
            return False
        for function, (subjects, values, _) in self._measures.items():
            if list(map(function, subjects)) != values:
                return False
        return True

    def broken(self) -> Iterator[Any]:
        """The topics of the guards that no longer hold. An equal constant is as good as the same one."""
        for read, columns in ((dict.get, self._items), (getattr, self._fields)):
            for holder, key, value, topic in zip(*columns, strict=True):
                if (now := read(holder, key, ABSENT)) is not value and _token(now) != _token(value):
                    yield topic
        for collection, members, topic in self._collections:
            if [*map(_token, collection)] != [*map(_token, members)]:
                yield topic
        for function, columns in (*self._measures.items(), (len, self._sizes)):
            for subject, value, topic in zip(*columns, strict=True):
                if function(subject) != value:
                    yield topic


def _append(columns: tuple[list[Any], ...], *row: Any) -> None:
    for column, value in zip(columns, row, strict=True):
        column.append(value)


def _token(value: Any) -> Any:
    kind = type(value)
    if kind in (bool, int, str):
        return kind, value
    is_constant = issubclass(kind, CONSTANTS) and not kind.__dictoffset__
    return (kind, repr(value)) if is_constant else id(value)  # `repr` tells 0.0 from -0.0, and NaN is itself.


class undisturbed:
    """For a block that calls no code of the user's but through a `CompiledProgram`, or an env's.

    Nothing in it can change a network, so one check will do for all of it. It is entered every few env steps,
    so it is a class, which costs less than a generator.
    """

    def __enter__(self) -> None:
        self._token = _period.set(_period.get() or object())

    def __exit__(self, *_: object) -> None:
        _period.reset(self._token)


def disturb() -> None:
    """Say that code of the user's has run after all."""
    if _period.get() is not None:
        _period.set(object())


class DirtyFlag:
    """Set for its one owner whenever anything may have changed: always, unless `undisturbed`."""

    def __init__(self) -> None:
        self._period: object | None = None

    def test_and_clear(self) -> bool:
        earlier, self._period = self._period, _period.get()
        return earlier is None or earlier is not self._period
