"""Collecting in the learner's own process, where breakpoints work."""

import time
from contextlib import nullcontext

import numpy as np
import torch

from rl_lightning.compiler.team import team_of
from rl_lightning.core.contracts import Statistics
from rl_lightning.core.policy import Policy
from rl_lightning.envs.calls import EnvCall
from rl_lightning.samplers.collector import Collector
from rl_lightning.samplers.contract import Block, Collects, Job, OpenCollector
from rl_lightning.samplers.weights import WeightCopier, acting_copy, weights_of


class SerialSampler:
    """It has no background, so a request is done on the spot and the job's `ahead` must be 0."""

    def __init__(self, job: Job, open_collector: OpenCollector = Collector) -> None:
        self._job = job
        self._open_collector = open_collector
        self._collector: Collects | None = None

    def start(self, policy: Policy) -> None:
        own = acting_copy(policy)
        self._collector = self._open_collector(self._job, range(self._job.num_envs), own)
        self._copy_weights = WeightCopier()
        self._weights = weights_of(own)
        self._block = {key: np.zeros(*form) for key, form in self._collector.layout().items()}

    def set_weights(self, policy: Policy | None) -> None:
        self._copy_weights(policy, self._weights)

    def call(self, call: EnvCall) -> None:
        assert self._collector is not None
        self._collector.call(call)

    def request(self) -> None:
        assert self._collector is not None
        started = time.perf_counter()
        with team_of(torch.get_num_threads()) if self._collector.uses_team else nullcontext():
            self._statistics = self._collector.collect(self._block)
        self._statistics.sampling_seconds = time.perf_counter() - started

    def receive(self) -> tuple[Block, Statistics]:
        return self._block, self._statistics

    def close(self) -> None:
        collector, self._collector = self._collector, None
        if collector is not None:
            collector.close()
