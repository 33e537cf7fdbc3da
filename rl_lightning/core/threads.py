"""How many threads to use."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# The multiplications of the largest product, at which a second thread starts to gain on an idle machine.
_WORK_THAT_REPAYS_THREADS = 2**25
_WORK_PER_INPUT = 64  # About what a first convolution does.


def repays_threads(weights: Iterable[Tensor], rows: int, inputs: int = 0) -> bool:
    """For eager passes over `rows`, with `inputs` numbers in all. It goes by sizes, which repeat."""
    largest = max((weight.numel() for weight in weights), default=0)
    return max(largest * rows, inputs * _WORK_PER_INPUT) >= _WORK_THAT_REPAYS_THREADS


def usable_threads() -> int:
    """The CPUs that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def one_thread() -> Iterator[None]:
    """Small operations gain nothing from more, and on a busy machine each waits for its slowest thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
