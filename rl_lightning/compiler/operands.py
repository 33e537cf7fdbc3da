"""Which tensors an operation touches, and where in memory they lie."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from rl_lightning.compiler.recording import Call


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Operands nest only in lists and tuples, so this is several times quicker than a pytree."""
    found = []
    for value in values:
        if isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def tensors_of(call: Call) -> list[Tensor]:
    return tensors_in((*call.args, *call.kwargs.values(), *call.results))
