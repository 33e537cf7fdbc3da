"""Collecting in pinned worker processes, each with its own copy of the policy."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import Tensor

from rl_lightning.core.arrays import Forms
from rl_lightning.core.contracts import Statistics
from rl_lightning.core.policy import Policy
from rl_lightning.core.shared_memory import anonymous_file, map_arrays
from rl_lightning.samplers.balancing import even_out
from rl_lightning.samplers.collector import Collector
from rl_lightning.samplers.contract import Block, Job, OpenCollector
from rl_lightning.samplers.delegating import Delegate, DelegatingSampler
from rl_lightning.samplers.process import Cpus, WorkerProcess
from rl_lightning.samplers.weights import PolicyParts, copy_weights, tensors_like
from rl_lightning.samplers.worker_pool import Tolerance


class ParallelSampler(DelegatingSampler):
    """Workers write their columns of a shared block, and meet the learner once per collection.

    There is a block and a copy of the weights for each collection that can be under way, and one more. So
    neither side touches memory that the other is using, and nothing needs a lock.

    Args:
        cpus: those of each worker.
        balances: lets workers trade their CPUs.
    """

    def __init__(
        self,
        job: Job,
        cpus: Sequence[Cpus],
        tolerance: Tolerance | None = None,
        open_collector: OpenCollector = Collector,
        balances: bool = False,
    ) -> None:
        super().__init__(job, len(cpus), tolerance or Tolerance(), open_collector)
        self._cpus = cpus
        self._balances = balances
        self._files = ExitStack()
        self._requested = self._received = 0
        self._last_seconds = 0.0

    def start(self, policy: Policy) -> None:
        self._shared = [
            self._files.enter_context(anonymous_file()).fileno() for _ in range(self._job.ahead + 2)
        ]
        self._published = _PublishedWeights(self._shared[1:])
        super().start(policy)
        self._blocks = _map_blocks(self._shared[0], self._layout, self._job)

    def follow(self, policy: Policy) -> None:
        self._note_changes(policy)
        slot = self._requested % len(self._blocks)
        copy_weights(self._published.of(slot, self._mirror.copy), self._mirror.weights)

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

    def _delegate(self) -> tuple[Any, ...]:
        return _SharedMemoryDelegate, self._shared


class _SharedMemoryDelegate(Delegate):
    def __init__(self, files: list[int], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._blocks = _map_blocks(files[0], self.layout(), self.job)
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


def _map_blocks(descriptor: int, layout: Forms, job: Job) -> list[Block]:
    slots = range(job.ahead + 1)
    arrays = map_arrays(descriptor, {(slot, key): form for slot in slots for key, form in layout.items()})
    return [{key: arrays[slot, key] for key in layout} for slot in slots]
