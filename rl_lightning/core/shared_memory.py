"""Memory shared with workers through a file descriptor. It has no name, so no crash can leak it."""

import math
import mmap
import os
import tempfile
from collections.abc import Mapping
from typing import Any, BinaryIO, TypeVar

import numpy as np

Key = TypeVar("Key")
_ALIGNMENT = 64


def anonymous_file() -> BinaryIO:
    if hasattr(os, "memfd_create"):  # Unlike /dev/shm, it is not capped at 64 MB in a container.
        return os.fdopen(os.memfd_create("rl_lightning"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def map_arrays(descriptor: int, layout: Mapping[Key, tuple[tuple[int, ...], Any]]) -> dict[Key, np.ndarray]:
    """Arrays of the given shapes and dtypes. Processes that map one file with one layout share them."""
    offsets, size = {}, 0
    for key, (shape, dtype) in layout.items():
        offsets[key] = size
        size += (math.prod(shape) * np.dtype(dtype).itemsize // _ALIGNMENT + 1) * _ALIGNMENT
    if os.fstat(descriptor).st_size < size:
        os.ftruncate(descriptor, size)
    memory = mmap.mmap(descriptor, size)
    return {key: np.ndarray(shape, dtype, memory, offsets[key]) for key, (shape, dtype) in layout.items()}
