"""Collecting on a Ray cluster, for simulators that outgrow one machine."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lightning.core.contracts import Statistics
from rl_lightning.core.policy import Policy
from rl_lightning.envs.calls import EnvCall
from rl_lightning.samplers.collector import Collector
from rl_lightning.samplers.contract import Block, Job
from rl_lightning.samplers.crew import Tolerance
from rl_lightning.samplers.delegating import Delegate, DelegatingSampler
from rl_lightning.samplers.ray_actors import RayWorker
from rl_lightning.samplers.weights import WeightCopier, tensors_like, weights_of


class RaySampler(DelegatingSampler):
    """As the parallel sampler, but weights and blocks travel as messages.

    Args:
        ray: the package, connected to a cluster.
    """

    def __init__(self, job: Job, ray: Any, num_workers: int, tolerance: Tolerance | None = None) -> None:
        self._tolerance = tolerance or Tolerance()
        super().__init__(job, num_workers, self._tolerance, Collector)
        self._ray = ray
        self._copy_weights = WeightCopier()

    def start(self, policy: Policy) -> None:
        self._bytes = [np.zeros(max(weight.nbytes, 8), np.uint8) for weight in weights_of(policy)]
        self._weights = tensors_like(weights_of(policy), self._bytes)
        super().start(policy)

    def set_weights(self, policy: Policy | None) -> None:
        self._copy_weights(policy, self._weights)

    def request(self) -> None:
        self._request([each.copy() for each in self._bytes])  # A replacement may need them later.

    def receive(self) -> tuple[Block, Statistics]:
        parts, statistics = self._receive()
        return {
            key: np.concatenate([part[key] for part in parts], axis=1) for key in self._layout
        }, statistics

    def _launch(self, index: int) -> RayWorker:
        return RayWorker(self._ray, self._name(index), self._tolerance.timeout)

    def _delegate(self) -> tuple[Any, ...]:
        return (_MessageDelegate,)


class _MessageDelegate(Delegate):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # The other workers' columns are never touched, and so take no memory.
        self._block = {key: np.zeros(*form) for key, form in self.layout().items()}

    def collect(self, weights: list[np.ndarray], calls: Sequence[EnvCall]) -> tuple[Block, Statistics]:
        statistics = self.fill(self._block, tensors_like(self.weights, weights), calls)
        own = slice(self.columns.start, self.columns.stop)
        return {key: rows[:, own] for key, rows in self._block.items()}, statistics
