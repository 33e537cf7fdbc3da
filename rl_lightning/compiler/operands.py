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


def extent(tensor: Tensor) -> range:
    """The addresses from its first byte to its last. Two storages can hold the same ones, as with NumPy."""
    start = tensor.data_ptr()
    if tensor.is_contiguous() or not tensor.numel():
        return range(start, start + tensor.nbytes)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + (last + 1) * tensor.element_size())


def overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


def depends_on_order(out: Tensor, operands: Iterable[Tensor]) -> bool:
    """Whether writing one element of `out` may change what is read for another."""
    written = extent(out)
    return _overlaps_itself(out) or any(
        overlap(written, extent(each)) and view_of(each) != view_of(out)
        for each in operands
        if each is not out
    )


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def view_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
