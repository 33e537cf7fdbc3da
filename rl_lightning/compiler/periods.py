"""Stretches of time in which no code runs that could change a network, so that one check of it will do."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_period: ContextVar[object | None] = ContextVar("undisturbed", default=None)


@contextmanager
def undisturbed() -> Iterator[None]:
    """For a block that calls no code of the user's but through a `CompiledProgram`, or an env's."""
    token = _period.set(_period.get() or object())
    try:
        yield
    finally:
        _period.reset(token)


def disturb() -> None:
    """Say that code of the user's has run after all."""
    if _period.get() is not None:
        _period.set(object())


class Recheck:
    """Tells its one owner whether anything may have changed since it last asked."""

    def __init__(self) -> None:
        self._period: object | None = None

    def is_due(self) -> bool:
        earlier, self._period = self._period, _period.get()
        return earlier is None or earlier is not self._period
