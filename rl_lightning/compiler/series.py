"""Runs compiled programs in turn, many times over, with no Python between them."""

import ctypes
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rl_lightning.compiler import thread_pool, toolchain
from rl_lightning.compiler.native import OUT_OF_RANGE, NativeProgram
from rl_lightning.compiler.program import CompiledProgram
from rl_lightning.core import devices

Feed = tuple[Tensor, np.ndarray]
"""A contiguous tensor that the programs read, and what it is to hold in each round."""


def can_run_in_series(*programs: CompiledProgram) -> bool:
    executables = [program.executable for program in programs]
    has_torch = any(isinstance(each, NativeProgram) and each.left_to_torch for each in executables)
    return not has_torch and all(program.is_ready() for program in programs)


def run_in_series(
    first: CompiledProgram, watched: Tensor, second: CompiledProgram, feeds: Sequence[Feed]
) -> int:
    """Each round fills the fed tensors, and runs `first` and `second`. Returns how many rounds were whole.

    On a CPU it stops before `second` if the float32 `watched` is not finite. A GPU is not waited for.
    """
    rounds = len(feeds[0][1])
    for program in (first, second):
        program.count_reruns(rounds)
    if isinstance(first.executable, NativeProgram) and isinstance(second.executable, NativeProgram):
        return _run_natively(first.executable, watched, second.executable, feeds)
    assert first.executable is not None and second.executable is not None
    tables = [target.new_empty(rows.shape) for target, rows in feeds]
    for table, (_, rows) in zip(tables, feeds, strict=True):
        devices.upload(table, rows)
    targets = [target for target, _ in feeds]
    for rows in zip(*tables, strict=True):  # type: ignore[assignment]
        torch._foreach_copy_(targets, rows)  # type: ignore[arg-type]
        first.executable()
        second.executable()
    return rounds


def _run_natively(first: NativeProgram, watched: Tensor, second: NativeProgram, feeds: Sequence[Feed]) -> int:
    library, done = toolchain.build(""), ctypes.c_longlong()

    def row(name: str, *words: int) -> tuple[bytes, int]:
        kernel = ctypes.cast(getattr(library, name), ctypes.c_void_p).value
        return struct.pack(f"{3 + len(words)}P", kernel, 0, len(words), *words), 1

    arrays = [np.ascontiguousarray(rows, target.numpy().dtype) for target, rows in feeds]
    counter = ctypes.addressof(done)
    parts = [
        *(
            row("feed", target.data_ptr(), rows.ctypes.data, target.nbytes, counter)
            for (target, _), rows in zip(feeds, arrays, strict=True)
        ),
        first.table,
        row("fail_unless_finite", watched.data_ptr()),
        second.table,
        row("count", counter),
    ]
    table, kernels = b"".join(part for part, _ in parts), sum(count for _, count in parts)
    if library.run(table, kernels, thread_pool.current.get(), len(arrays[0])) and watched.isfinite():
        raise IndexError(OUT_OF_RANGE)
    return done.value
