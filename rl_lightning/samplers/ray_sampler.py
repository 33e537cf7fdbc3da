"""Collecting on a Ray cluster, for simulators that outgrow one machine."""

from types import ModuleType
from typing import Any

import numpy as np

from rl_lightning.core.contracts import Statistics
from rl_lightning.core.policy import Policy
from rl_lightning.samplers.base import Block, SamplerConfig
from rl_lightning.samplers.collector import Collector
from rl_lightning.samplers.ray_actors import RayWorker
from rl_lightning.samplers.weights import copy_weights, tensors_like
from rl_lightning.samplers.worker_pool import FaultTolerance
from rl_lightning.samplers.worker_sampler import RolloutWorker, WorkerSampler


class RaySampler(WorkerSampler):
    """As the parallel sampler, but weights and blocks travel as messages.

    Args:
        ray: the package, connected to a cluster.
    """

    def __init__(
        self,
        config: SamplerConfig,
        ray: ModuleType,
        num_workers: int,
        tolerance: FaultTolerance | None = None,
    ) -> None:
        self._tolerance = tolerance or FaultTolerance()
        super().__init__(config, num_workers, self._tolerance, Collector)
        self._ray = ray

    def follow(self, policy: Policy) -> None:
        self._note_changes(policy)
        weights = self._sync.weights
        self._bytes = [np.zeros(max(weight.nbytes, 8), np.uint8) for weight in weights]
        copy_weights(tensors_like(weights, self._bytes), weights)

    def request(self) -> None:
        self._request(self._bytes)

    def receive(self) -> tuple[Block, Statistics]:
        parts, statistics = self._receive()
        return {
            key: np.concatenate([part[key] for part in parts], axis=1) for key in self._layout
        }, statistics

    def _launch(self, index: int) -> RayWorker:
        return RayWorker(self._ray, self._name(index), self._tolerance.timeout)

    def _worker_class(self) -> tuple[Any, ...]:
        return (_MessageWorker,)


class _MessageWorker(RolloutWorker):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # The other workers' columns are never touched, and so take no memory.
        self._block = {key: np.zeros(*form) for key, form in self.layout().items()}

    def run(self, weights: list[np.ndarray]) -> tuple[Block, Statistics]:
        statistics = self.fill(self._block, tensors_like(self.parts.weights(), weights))
        own = slice(self.columns.start, self.columns.stop)
        return {key: rows[:, own] for key, rows in self._block.items()}, statistics
