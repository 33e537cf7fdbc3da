"""The CPUs of one rank's learner and workers, worked out from what the machine and the job allow."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil
import torch

from rl_lightning.samplers.placement.claims import CpuClaims
from rl_lightning.samplers.placement.machine import Core, Machine
from rl_lightning.samplers.process import Cpus


class Placement(NamedTuple):
    learner: Cpus
    workers: list[Cpus]
    server: Cpus = None
    """Of the process that acts for the workers of an asynchronous batched sampler."""
    threads: int | None = None
    """The most that the learner may use."""

    def __str__(self) -> str:
        parts = [f"learner {_where(self.learner)}"]
        if self.server is not None:
            parts.append(f"acting {_where(self.server)}")
        if self.workers and self.workers[0] is not None:
            shown = " ".join(f"({_ranges(cpus or ())})" for cpus in self.workers)
            parts.append(f"workers on {shown}")
        return ", ".join(parts)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """This process is the learner for a block, and then has its former CPUs and threads."""
        threads, cpus = torch.get_num_threads(), self.learner and psutil.Process().cpu_affinity()
        try:
            _pin_all_threads(self.learner)
            torch.set_num_threads(min(threads, self.threads or threads))
            yield
        finally:
            _pin_all_threads(cpus)
            torch.set_num_threads(threads)


class Share(NamedTuple):
    """One rank's part of its machine."""

    cores: list[Core]
    busy: int
    """How many CPUs it may keep busy, which a quota can make fewer than it has."""
    pins: bool
    has_neighbours: bool

    def spare(self, kept: int) -> list[int]:
        """The CPUs that remain when some cores are kept for others. Second hyperthreads come last."""
        cores = self.cores if len(self.cores) > kept else [(cpu,) for core in self.cores for cpu in core]
        cores = cores[min(kept, len(cores) - 1) :]
        return [cpu for rung in itertools.zip_longest(*cores) for cpu in rung if cpu is not None]

    def room(self, kept: int) -> int:
        """For how many busy workers there is then room."""
        return max(min(len(self.spare(kept)), self.busy - kept), 1)

    def place(
        self, claims: CpuClaims, workers: int, kept: int, is_async: bool, has_server: bool
    ) -> Placement:
        threads = max(self.busy - is_async * (workers + has_server), 1)
        if not self.pins:
            return Placement(None, [None] * workers, None, threads)
        taken = [claims.take(self.spare(kept)) for _ in range(workers)]
        learner = server = every = [cpu for core in self.cores for cpu in core]
        if is_async:
            free = [core for core in self.cores if not set(core) & set(taken)]
            free = free or [(cpu,) for cpu in every if cpu not in taken] or [tuple(every)]
            if has_server:
                server = list(free.pop()) if len(free) > 1 else sorted(set(taken))
            learner = [cpu for core in free for cpu in core]
        is_confined = self.has_neighbours or (is_async and workers > 0)
        return Placement(
            learner if is_confined else None,
            [(cpu,) for cpu in taken],
            server if has_server else None,
            min(threads, len(learner)),
        )


def share_of(machines: Sequence[Machine], rank: int, chosen: Sequence[int] | None, pins: bool) -> Share:
    """Ranks on one machine get different cores, as long as there are enough.

    Args:
        machines: what each rank sees.
        chosen: the CPUs that the user has named, if any.
    """
    own = machines[rank]
    neighbours = {index: each for index, each in enumerate(machines) if each.name == own.name}
    cores = own.cores
    if chosen is not None:
        if own.can_pin and not set(chosen) <= set(own.cpus):
            raise ValueError(
                f"affinity={list(chosen)} names CPUs outside this job's allowed set, {own.cpus}."
            )
        cores = [(cpu,) for cpu in dict.fromkeys(chosen)]
    else:
        narrower = [
            each for each in neighbours.values() if (len(each.cpus), each.cpus) < (len(own.cpus), own.cpus)
        ]
        cores = [core for core in cores if not any(set(core) & set(each.cpus) for each in narrower)] or cores
    sharers = [index for index, each in neighbours.items() if chosen is not None or each.cpus == own.cpus]
    cores = split_cores(cores, len(sharers))[sharers.index(rank)]
    limits = [
        quota / sum(key in each.quotas for each in neighbours.values()) for key, quota in own.quotas.items()
    ]
    busy = math.ceil(min([sum(map(len, cores)), *limits]))
    return Share(cores, max(busy, 1), pins and own.can_pin, has_neighbours=len(neighbours) > 1)


def split_cores(cores: list[Core], parts: int) -> list[list[Core]]:
    """Into contiguous blocks. With too few cores, hyperthreads are split up, and then CPUs are shared."""
    if len(cores) < parts:
        cores = [(cpu,) for core in cores for cpu in core]
    starts = [len(cores) * part // parts for part in range(parts + 1)]
    return [cores[start : max(stop, start + 1)] for start, stop in itertools.pairwise(starts)]


def _pin_all_threads(cpus: Cpus) -> None:
    """Linux pins one thread at a time, and PyTorch's and gloo's are running already."""
    if cpus and hasattr(os, "sched_setaffinity"):
        for thread in psutil.Process().threads():
            with suppress(OSError):
                os.sched_setaffinity(thread.id, cpus)
    elif cpus:
        psutil.Process().cpu_affinity(list(cpus))


def _where(cpus: Cpus) -> str:
    return "unpinned" if cpus is None else f"on ({_ranges(cpus)})"


def _ranges(cpus: Sequence[int]) -> str:
    pairs = itertools.groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])
    runs = [[cpu for _, cpu in run] for _, run in pairs]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
