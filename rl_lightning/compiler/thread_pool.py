"""Helper threads that share the parts of large kernels.

PyTorch's own pool would make every kernel wait for its slowest thread, which on a busy machine is ruinous.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from rl_lightning.compiler import toolchain
from rl_lightning.compiler.loops import PARTS

_CACHE_LINE = 64
_POOL_BYTES = 1024  # Room for `Pool` in thread_pool.h, whose first word is `stop`.

current: ContextVar[ctypes.c_void_p | None] = ContextVar("pool", default=None)


@contextmanager
def thread_pool(threads: int) -> Iterator[None]:
    """For a block, native programs in this thread use up to `threads` threads. Their results are the same."""
    threads = min(threads, PARTS)
    if threads < 2 or current.get() is not None:
        yield
        return
    memory = ctypes.create_string_buffer(_POOL_BYTES + _CACHE_LINE)
    address = ctypes.addressof(memory) + -ctypes.addressof(memory) % _CACHE_LINE
    pool = ctypes.c_void_p(address)
    helpers = []
    cpu = ctypes.CDLL(None).sched_getcpu() if sys.platform == "linux" else None
    token = current.set(pool)
    try:
        for index in range(1, threads):
            helper = threading.Thread(target=_help, args=(pool, index, threads, cpu, memory), daemon=True)
            helper.start()
            helpers.append(helper)
        yield
    finally:
        ctypes.c_longlong.from_address(address).value = 1
        current.reset(token)
        for helper in helpers:
            helper.join()


def _help(pool: ctypes.c_void_p, index: int, threads: int, busy_cpu: int | None, memory: object) -> None:
    """Holding `memory` keeps it alive, even if an interrupt stops the wait for this thread."""
    if busy_cpu is not None:
        # A new thread can start on its parent's CPU, and one that keeps yielding is slow to be moved.
        allowed = os.sched_getaffinity(0)
        with suppress(OSError):
            os.sched_setaffinity(0, allowed - {busy_cpu})
            os.sched_setaffinity(0, allowed)
    _library().help(pool, index, threads)


@functools.cache
def _library() -> ctypes.CDLL:
    return toolchain.build("")
