"""What the samplers share whose workers each have envs and a copy of the policy, here or on a cluster."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import cloudpickle
from torch import Tensor

from rl_lightning.core.contracts import Statistics
from rl_lightning.core.policy import Policy
from rl_lightning.core.seeding import Stream, derive_seed, seed_globals
from rl_lightning.envs.calls import EnvCall
from rl_lightning.samplers.contract import Block, Job, OpenCollector
from rl_lightning.samplers.crew import Crew, Tolerance, Worker
from rl_lightning.samplers.process import pickle_for_workers
from rl_lightning.samplers.weights import acting_copy, copy_weights, weights_of


class DelegatingSampler:
    """A subclass says how a worker is launched, and how weights and blocks travel.

    A worker that replaces another collects afresh whatever that one still owed.
    """

    def __init__(self, job: Job, size: int, tolerance: Tolerance, open_collector: OpenCollector) -> None:
        self._job = job
        self._columns = job.deal(size)
        self._open_collector = open_collector
        self._crew = Crew(job, tolerance, self._launch, self._creation)
        self._calls: list[EnvCall] = []
        self._calls_before: deque[int] = deque()  # How many there were at each request under way.
        self._calls_sent = 0

    def start(self, policy: Policy) -> None:
        try:
            self._policy = pickle_for_workers(acting_copy(policy))
            pickle_for_workers(self._job)
            self._crew.launch(len(self._columns))
            self._crew.create()
            self._crew.send_all("layout")
            self._layout, *others = self._crew.receive(lambda _: [])
            if any(layout != self._layout for layout in others):
                raise ValueError("The envs in different workers have different spaces.")
        except BaseException:
            self.close()
            raise

    def call(self, call: EnvCall) -> None:
        self._calls.append(call)

    def close(self) -> None:
        self._crew.close()

    def _launch(self, index: int) -> Worker:
        raise NotImplementedError

    def _delegate(self) -> tuple[Any, ...]:
        """A subclass of `Delegate`, and the arguments that it takes before those of its base."""
        raise NotImplementedError

    def _name(self, index: int) -> str:
        return f"Worker {index} (envs {self._columns[index][0]} to {self._columns[index][-1]})"

    def _creation(self, index: int, job: Job) -> tuple[Any, ...]:
        return *self._delegate(), job, self._columns[index], self._policy, self._open_collector

    def _request(self, weights: Any) -> None:
        self._calls_before.append(self._calls_sent)
        self._crew.send_all("collect", weights, self._calls[self._calls_sent :])
        self._calls_sent = len(self._calls)

    def _receive(self) -> tuple[list[Any], Statistics]:
        """What each worker sends back of its block, and the statistics of all."""
        earlier_calls = self._calls[: self._calls_before.popleft()]
        cut_envs: list[int] = []

        def catch_up(index: int) -> list[tuple[Any, ...]]:
            cut_envs.extend(self._columns[index])
            return [("call", earlier_calls)]

        parts, each = zip(*self._crew.receive(catch_up), strict=True)
        statistics = Statistics(cut_envs=cut_envs)
        for one in each:
            statistics.absorb(one)
        statistics.sampling_seconds = max(one.sampling_seconds for one in each)
        return list(parts), statistics


class Delegate:
    """The worker's side. A subclass adds `collect(weights, calls)`."""

    def __init__(self, job: Job, columns: range, policy: bytes, open_collector: OpenCollector) -> None:
        seed_globals(derive_seed(job.seed, Stream.WORKER, columns.start), job.device)
        self.job, self.columns, self.policy = job, columns, cloudpickle.loads(policy)
        self._collector = open_collector(job, columns, self.policy)
        self.weights = weights_of(self.policy)
        self.layout, self.close = self._collector.layout, self._collector.close

    def call(self, calls: Sequence[EnvCall]) -> None:
        for call in calls:
            self._collector.call(call)

    def fill(self, block: Block, weights: list[Tensor], calls: Sequence[EnvCall]) -> Statistics:
        started = time.perf_counter()
        self.call(calls)
        copy_weights(self.weights, weights)
        statistics = self._collector.collect(block)
        statistics.sampling_seconds = time.perf_counter() - started
        return statistics
