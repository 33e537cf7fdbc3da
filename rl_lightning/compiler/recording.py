"""Writes down the ATen operations that a function runs, with the very tensors that they touch.

The tensors are kept alive, so a replay reads and writes the same memory. Views therefore need no replay,
and in-place operations (BatchNorm's statistics, an optimiser's step) need no special care.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rl_lightning.core.devices import CPU

aten = torch.ops.aten

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_ESCAPES = {"numpy", "tolist", "__array__", "__dlpack__"}


@dataclass
class Call:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor | None]
    """The operation's outputs in order, with None for any that is not in new memory."""

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__

    def arguments(self) -> dict[str, Any]:
        """Every argument by its name in the schema, defaults included."""
        schema = self.op._schema.arguments
        named = {argument.name: argument.default_value for argument in schema}
        named.update(zip(named, self.args, strict=False))
        return named | self.kwargs


@dataclass
class Recording:
    calls: list[Call] = field(default_factory=list)
    obstacle: str | None = None
    """Why a replay would be wrong, if it would."""
    outline: list[Any] = field(default_factory=list)
    """Equal for two recordings exactly when either can stand in for the other."""


def record(function: Callable[[], None], device: torch.device = CPU) -> Recording:
    """Run `function` once, for real. It runs to its end even if it turns out not to be replayable."""
    recording = Recording()
    # Validation branches on values, which would bar every loss that uses `torch.distributions`.
    validates = torch.distributions.Distribution._validate_args
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        with _EscapeWatch(recording), _Recorder(recording, device):
            function()
    finally:
        torch.distributions.Distribution.set_default_validate_args(validates)
    return recording


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _EscapeWatch(TorchFunctionMode):
    """Notices values leaving torch by the routes that bypass the dispatcher."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _ESCAPES:
            self._recording.obstacle = f"it takes values out of torch with `{func.__name__}`"
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, recording: Recording, device: torch.device) -> None:
        super().__init__()
        self._recording = recording
        self._device = device
        self._made: dict[int, int] = {}  # Memory made during the recording, numbered in order.
        self._allocations: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which costs every worker a second or two.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_literal = op is aten.lift_fresh.default
        if is_literal:
            op = aten.clone.default  # `torch.tensor(0.)` must start from 0 in every replay.
        result = op(*args, **kwargs)
        if self._recording.obstacle is None and op.namespace != "profiler":
            self._recording.obstacle = _obstacle(op, args, _tensors((args, kwargs, result)), self._device)
            if self._recording.obstacle is None and torch.Tag.inplace_view not in op.tags:
                self._add(op, args, kwargs, result, is_literal)
        return result

    def _add(self, op: Any, args: Any, kwargs: Any, result: Any, is_literal: bool) -> None:
        inputs = {memory_of(tensor) for tensor in _tensors((args, kwargs))}
        outputs = tree_leaves(result)
        # `detach` freezes shape and strides, which later code may change in place.
        results = [
            output.detach() if isinstance(output, Tensor) and memory_of(output) not in {0, *inputs} else None
            for output in outputs
        ]
        for made in _tensors(results):
            self._made[memory_of(made)] = len(self._made)
        if _tensors(outputs) and not _tensors(results) and not op._schema.is_mutable:
            return  # A view.
        frozen_args, frozen_kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        call = Call(op, frozen_args, frozen_kwargs, results)
        if call.name in _ALLOCATIONS:
            self._allocations += _tensors(results)
            return
        self._recording.calls.append(call)
        described = [_contents(result)] if is_literal else map(self._describe, tree_leaves((args, kwargs)))
        self._recording.outline.append((op, *described))

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value if value == value else "nan"
        memory = memory_of(value)
        origin = ("made", self._made[memory]) if memory in self._made else ("given", memory)
        return origin, value.shape, value.stride(), value.storage_offset()


def _contents(dense: Tensor) -> tuple[torch.Size, bytes]:
    return dense.shape, ctypes.string_at(dense.data_ptr(), dense.nbytes)


def _obstacle(op: Any, args: Any, tensors: list[Tensor], device: torch.device) -> str | None:
    # A CUDA graph would keep the value that a tensor on the CPU had when it was captured.
    if any(tensor.layout != torch.strided or tensor.device.type != device.type for tensor in tensors):
        return f"it uses tensors that are sparse or not on the {device.type.upper()}"
    if torch.Tag.data_dependent_output in op.tags:
        return "it reads a tensor's value in Python, as `if tensor:` and `.item()` do"
    has_fixed_shape = torch.Tag.dynamic_output_shape not in op.tags
    if op is aten.index.Tensor:
        has_fixed_shape = all(index.dtype not in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    return None if has_fixed_shape else f"the shape of `{op.overloadpacket.__name__}` depends on the data"
