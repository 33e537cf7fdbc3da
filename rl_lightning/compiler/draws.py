"""Notices draws from NumPy and `random`.

Comparing recordings cannot: two flips of a coin often agree, and a replay would keep that side for good.
"""

import gc
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np
from torch import nn
from torch.utils._pytree import tree_leaves


class Draws:
    """Watches the global generators, and those that `function` or the modules of `owner` have at hand."""

    def __init__(self, function: Callable[[], None], owner: nn.Module) -> None:
        found = [value for value in _at_hand(function, owner) if _is_generator(type(value))]
        self._generators = [random, np.random, *found]
        self._states = [_state(each) for each in self._generators]

    def noticed(self) -> str | None:
        if self._states == [_state(each) for each in self._generators]:
            return None
        return "it draws from NumPy or `random`, which a replay would not do again (draw with torch instead)"


def _at_hand(function: Callable[[], None], owner: nn.Module) -> Iterator[Any]:
    """Attributes and their fields, and the globals and closures of methods."""
    classes = {base for module in owner.modules() for base in type(module).__mro__}
    members = [value for holder in (*owner.modules(), *classes) for value in vars(holder).values()]
    namespaces: dict[int, Any] = {}
    for value in (function, *members):
        yield value
        # Only the type is asked, since a proxy runs its own code for any attribute.
        if type(value) is FunctionType:
            namespaces[id(value.__globals__)] = value.__globals__
            yield from gc.get_referents(*value.__closure__ or ())
        else:
            with suppress(AttributeError):
                namespaces[id(value)] = object.__getattribute__(value, "__dict__")
    for namespace in namespaces.values():
        yield from list(namespace.values())  # Another thread may be adding to it.


def _is_generator(kind: type) -> bool:
    has_state = not issubclass(kind, random.SystemRandom)
    return has_state and issubclass(kind, random.Random | np.random.RandomState | np.random.Generator)


def _state(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    is_legacy = hasattr(generator, "get_state")
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return [leaf.tobytes() if isinstance(leaf, np.ndarray) else leaf for leaf in tree_leaves(state)]
