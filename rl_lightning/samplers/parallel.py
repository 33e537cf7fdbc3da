"""Collecting in pinned worker processes, each with its own copy of the policy."""

import contextlib
import itertools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.contracts import Statistics
from rl_lightning.core.policy import Policy
from rl_lightning.core.seeding import Stream, derive_seed, seed_globals
from rl_lightning.core.shared_memory import anonymous_file, map_arrays
from rl_lightning.samplers.affinity import Affinity, CpuClaims
from rl_lightning.samplers.balancing import even_out
from rl_lightning.samplers.collector import Collector
from rl_lightning.samplers.contract import Block, Job
from rl_lightning.samplers.process import WorkerProcess, receive
from rl_lightning.samplers.weights import WeightCopier, acting_copy, copy_weights, weights_of

Found = TypeVar("Found")


class ParallelSampler:
    """Workers write their columns of a shared block, and meet the learner once per collection.

    Args:
        unit: envs are dealt out in multiples of this, the width of one vector env.
        timeout: the seconds for which a worker may make no progress.
    """

    def __init__(
        self,
        job: Job,
        num_workers: int,
        affinity: Affinity = "auto",
        timeout: float | None = 60,
        unit: int = 1,
    ) -> None:
        self._job = job
        self._affinity = affinity
        self._timeout = timeout
        bounds = [job.num_envs // unit * index // num_workers * unit for index in range(num_workers + 1)]
        self._columns = [range(start, stop) for start, stop in itertools.pairwise(bounds)]
        self._workers: list[WorkerProcess] = []
        self._last_seconds = 0.0
        self._resources = contextlib.ExitStack()
        self._block: Block = {}
        self._copy_weights = WeightCopier([])

    def start(self, policy: Policy) -> None:
        try:
            self._start(acting_copy(policy))
        except BaseException:
            self.close()
            raise

    def _start(self, own: Policy) -> None:
        pickled = _pickle_for_workers((self._job, own))
        claims = CpuClaims(self._affinity)
        self._resources.callback(claims.release)
        with anonymous_file() as block_file, anonymous_file() as weights_file:
            shared = [block_file.fileno(), weights_file.fileno()]
            self._copy_weights = WeightCopier(_map_weights(shared[1], own))
            for index, columns in enumerate(self._columns):
                name = f"Worker {index} (envs {columns[0]} to {columns[-1]})"
                self._workers.append(WorkerProcess(name, claims.take(), shared))
                self._resources.callback(self._workers[-1].close)
            for worker, columns in zip(self._workers, self._columns, strict=True):
                worker.send("create", _WorkerSide, pickled, columns, *shared)
            receive(self._workers, self._timeout)
            for worker in self._workers:
                worker.send("layout")
            layouts = receive(self._workers, self._timeout)
            if any(layout != layouts[0] for layout in layouts):
                raise ValueError("The envs in different workers have different spaces.")
            self._block = map_arrays(shared[0], layouts[0])

    def set_weights(self, policy: Policy | None) -> None:
        self._copy_weights(policy)

    def collect(self) -> tuple[Block, Statistics]:
        started = time.perf_counter()
        for worker in self._workers:
            worker.send("collect")
        if self._affinity == "auto":
            even_out(self._workers, self._last_seconds)
        statistics = Statistics()
        for part in receive(self._workers, self._timeout):
            statistics.absorb(part)
        self._last_seconds = time.perf_counter() - started
        return self._block, statistics

    def close(self) -> None:
        for worker in self._workers:
            worker.ask_to_close()  # All at once, so that they wind down side by side.
        self._workers, self._block, self._copy_weights = [], {}, WeightCopier([])
        self._resources.close()


class _WorkerSide:
    def __init__(self, pickled: bytes, columns: range, block_file: int, weights_file: int) -> None:
        from rl_lightning.samplers.serving import show_progress  # POSIX only.

        job, policy = cloudpickle.loads(pickled)
        seed_globals(derive_seed(job.seed, Stream.WORKER, columns.start))
        self._weights = weights_of(policy)
        self._published = _map_weights(weights_file, policy)
        self._collector = Collector(job, columns, policy, show_progress)
        self._block = map_arrays(block_file, self._collector.layout())
        self.layout = self._collector.layout
        self.close = self._collector.close

    def collect(self) -> Statistics:
        copy_weights(self._weights, self._published)
        return self._collector.collect(self._block)


def probe_in_worker(probe: Callable[[], Found], timeout: float | None) -> Found:
    """Look at an env from a safe distance: it may exit, crash or hang."""
    _pickle_for_workers(probe)
    with contextlib.closing(WorkerProcess("Worker 0, making the first env,")) as worker:
        worker.send("create", lambda: probe)
        receive([worker], timeout)
        worker.send("__call__")
        return receive([worker], timeout)[0]


class UnpicklableError(TypeError):
    pass


def _pickle_for_workers(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise UnpicklableError(
            f"The env or the policy cannot be sent to a worker ({error}). Open files, locks and "
            "connections inside the factory, or use sampler='serial'."
        ) from error


def _map_weights(descriptor: int, policy: Policy) -> list[Tensor]:
    """Shared tensors shaped like the policy's. They go by way of bytes, since NumPy lacks some dtypes."""
    weights = weights_of(policy)
    layout = {index: ((max(weight.nbytes, 8),), np.uint8) for index, weight in enumerate(weights)}
    return [
        torch.from_numpy(array)[: weight.nbytes].view(weight.dtype).view(weight.shape)
        for weight, array in zip(weights, map_arrays(descriptor, layout).values(), strict=True)
    ]
