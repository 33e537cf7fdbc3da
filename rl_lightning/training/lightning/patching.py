"""Stands in for a method of one of Lightning's objects, where Lightning offers no hook."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def shadowing(owner: object, name: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, calls of the method go to `stand_in`, which gets the method before their arguments."""
    own, method = vars(owner).get(name), getattr(owner, name)
    vars(owner)[name] = lambda *args, **kwargs: stand_in(method, *args, **kwargs)
    try:
        yield
    finally:
        del vars(owner)[name]
        if own is not None:
            vars(owner)[name] = own


class View:
    """An object, with other values for some of its attributes."""

    def __init__(self, original: object, **attributes: Any) -> None:
        vars(self).update(attributes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
