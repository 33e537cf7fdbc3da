"""Collecting in the learner's own process, where breakpoints work."""

from contextlib import nullcontext

import numpy as np
import torch

from rl_lightning.compiler.team import team_of
from rl_lightning.core.contracts import Statistics
from rl_lightning.core.policy import Policy
from rl_lightning.samplers.collector import Collector
from rl_lightning.samplers.contract import Block, Job
from rl_lightning.samplers.weights import WeightCopier, acting_copy, weights_of


class SerialSampler:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._collector: Collector | None = None

    def start(self, policy: Policy) -> None:
        own = acting_copy(policy)
        self._copy_weights = WeightCopier(weights_of(own))
        self._collector = Collector(self._job, range(self._job.num_envs), own)
        self._block = {key: np.zeros(*form) for key, form in self._collector.layout().items()}

    def set_weights(self, policy: Policy | None) -> None:
        self._copy_weights(policy)

    def collect(self) -> tuple[Block, Statistics]:
        assert self._collector is not None
        with team_of(torch.get_num_threads()) if self._collector.uses_team else nullcontext():
            return self._block, self._collector.collect(self._block)

    def close(self) -> None:
        collector, self._collector = self._collector, None
        if collector is not None:
            collector.close()
