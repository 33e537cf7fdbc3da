"""Keeps workers on unequal cores in step.

A collection lasts as long as its slowest worker, and cores differ: one may be an efficiency core, or be
shared with another job or another virtual machine.
"""

from collections.abc import Sequence
from multiprocessing.connection import wait

from rl_lightning.samplers.process import WorkerProcess

_SECONDS_THAT_REPAY_MOVING = 0.02
_FAR_BEHIND = 0.9


def even_out(workers: Sequence[WorkerProcess], expected_seconds: float) -> None:
    """Wait for half of a collection, and then have those far behind trade CPUs with those ahead."""
    if expected_seconds < _SECONDS_THAT_REPAY_MOVING:
        return
    wait([worker.connection for worker in workers], expected_seconds / 2)
    ranking = sorted(workers, key=lambda worker: worker.progress)
    for behind, ahead in zip(ranking[: len(ranking) // 2], reversed(ranking), strict=False):
        if behind.progress < _FAR_BEHIND * ahead.progress:
            slow, fast = behind.cpus, ahead.cpus
            behind.pin(fast)
            ahead.pin(slow)
