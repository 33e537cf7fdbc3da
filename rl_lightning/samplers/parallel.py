"""Collecting in pinned worker processes, each with its own copy of the policy."""

from collections.abc import Sequence
from contextlib import ExitStack
from multiprocessing.connection import wait
from typing import Any

import numpy as np
from torch import Tensor

from rl_lightning.core.arrays import Forms
from rl_lightning.core.contracts import Statistics
from rl_lightning.core.policy import Policy
from rl_lightning.core.shared_memory import anonymous_file, map_arrays
from rl_lightning.samplers.base import Block, OpenCollector, SamplerConfig
from rl_lightning.samplers.collector import Collector
from rl_lightning.samplers.process import Cpus, WorkerProcess
from rl_lightning.samplers.weights import PolicyParts, copy_weights, tensors_like
from rl_lightning.samplers.worker_pool import FaultTolerance
from rl_lightning.samplers.worker_sampler import RolloutWorker, WorkerSampler

_SECONDS_THAT_REPAY_MOVING = 0.02
_FAR_BEHIND = 0.9


class ParallelSampler(WorkerSampler):
    """Workers write their columns of a shared block, and meet the learner once per collection.

    There is a block and a copy of the weights for each collection that can be under way, and one more. So
    neither side touches memory that the other is using, and nothing needs a lock.

    Args:
        cpus: those of each worker.
        balances: lets workers trade their CPUs.
    """

    def __init__(
        self,
        config: SamplerConfig,
        cpus: Sequence[Cpus],
        tolerance: FaultTolerance | None = None,
        open_collector: OpenCollector = Collector,
        balances: bool = False,
    ) -> None:
        super().__init__(config, len(cpus), tolerance or FaultTolerance(), open_collector)
        self._cpus = cpus
        self._balances = balances
        self._files = ExitStack()
        self._requested = self._received = 0
        self._last_seconds = 0.0

    def start(self, policy: Policy) -> None:
        self._shared = [
            self._files.enter_context(anonymous_file()).fileno() for _ in range(self._config.ahead + 2)
        ]
        self._published = _PublishedWeights(self._shared[1:])
        super().start(policy)
        self._blocks = _map_blocks(self._shared[0], self._layout, self._config)

    def follow(self, policy: Policy) -> None:
        self._note_changes(policy)
        slot = self._requested % len(self._blocks)
        copy_weights(self._published.of(slot, self._sync.copy), self._sync.weights)

    def request(self) -> None:
        self._request(self._requested % len(self._blocks))
        self._requested += 1

    def receive(self) -> tuple[Block, Statistics]:
        if self._balances:
            even_out(self._pool.workers, self._last_seconds)
        _, statistics = self._receive()
        self._last_seconds = statistics.sampling_seconds
        self._received += 1
        return self._blocks[(self._received - 1) % len(self._blocks)], statistics

    def close(self) -> None:
        self._blocks, self._published = [], _PublishedWeights([])
        with self._files:
            super().close()

    def _launch(self, index: int) -> WorkerProcess:
        workers = self._pool.workers
        cpus = workers[index].cpus if index < len(workers) else self._cpus[index]
        return WorkerProcess(self._name(index), cpus, self._shared)

    def _worker_class(self) -> tuple[Any, ...]:
        return _SharedMemoryWorker, self._shared


class _SharedMemoryWorker(RolloutWorker):
    def __init__(self, files: list[int], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._blocks = _map_blocks(files[0], self.layout(), self.config)
        self._published = _PublishedWeights(files[1:])

    def run(self, slot: int) -> tuple[None, Statistics]:
        return None, self.fill(self._blocks[slot], self._published.of(slot, self.parts))


class _PublishedWeights:
    """Each slot has a file of its own, since a policy may gain a layer while other slots are in use."""

    def __init__(self, files: Sequence[int]) -> None:
        self._files = files
        self._mapped: dict[int, tuple[int, list[Tensor]]] = {}

    def of(self, slot: int, parts: PolicyParts) -> list[Tensor]:
        if slot not in self._mapped or self._mapped[slot][0] != parts.version:
            weights = parts.weights()
            layout = {index: ((max(each.nbytes, 8),), np.uint8) for index, each in enumerate(weights)}
            self._mapped[slot] = (
                parts.version,
                tensors_like(weights, map_arrays(self._files[slot], layout).values()),
            )
        return self._mapped[slot][1]


def _map_blocks(descriptor: int, layout: Forms, config: SamplerConfig) -> list[Block]:
    slots = range(config.ahead + 1)
    arrays = map_arrays(descriptor, {(slot, key): form for slot in slots for key, form in layout.items()})
    return [{key: arrays[slot, key] for key in layout} for slot in slots]


def even_out(workers: Sequence[WorkerProcess], expected_seconds: float) -> None:
    """Wait for half of a collection, and then have those far behind trade CPUs with those ahead.

    A collection lasts as long as its slowest worker, and cores differ: one may be an efficiency core, or be
    shared with another job or another virtual machine.
    """
    if expected_seconds < _SECONDS_THAT_REPAY_MOVING:
        return
    wait([worker.connection for worker in workers], expected_seconds / 2)
    ranking = sorted(workers, key=lambda worker: worker.progress)
    for behind, ahead in zip(ranking[: len(ranking) // 2], reversed(ranking), strict=False):
        if behind.progress < _FAR_BEHIND * ahead.progress:
            slow, fast = behind.cpus, ahead.cpus
            behind.pin(fast)
            ahead.pin(slow)
