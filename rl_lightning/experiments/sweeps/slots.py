"""Divides this machine between the runs that go at one time."""

import math
import os
from typing import NamedTuple

import torch

from rl_lightning.experiments.sweeps import attempts
from rl_lightning.experiments.sweeps.process import RunProcess, import_paths
from rl_lightning.experiments.sweeps.request import Request
from rl_lightning.experiments.sweeps.variants import Trial
from rl_lightning.samplers.placement.codes import AffinityCode
from rl_lightning.samplers.placement.machine import Core, Machine
from rl_lightning.samplers.placement.plan import split_cores


class Slot(NamedTuple):
    """None leaves that part as it is."""

    cpus: list[int] | None = None
    threads: int | None = None
    gpus: list[str] | None = None
    code: str | None = None

    def __str__(self) -> str:
        parts = [
            f"{name} {','.join(map(str, each))}"
            for name, each in (("CPU", self.cpus), ("GPU", self.gpus))
            if each
        ]
        return self.code or ", ".join(parts)

    def start(self, trial: Trial) -> RunProcess:
        arguments, log = attempts.prepare(trial, self.code), trial.folder / attempts.LOG
        return RunProcess(arguments, log, import_paths(), self.cpus, self.threads, self.gpus)


def local_slots(request: Request, machine: Machine, runs: int, wants_gpu: bool) -> list[Slot]:
    if request.affinity:
        codes = AffinityCode(request.affinity).every_slot(machine)
        _require(request.slots or 1, len(codes), f"the affinity code {request.affinity} has {len(codes)}")
        return [Slot(code=code) for code in codes[: request.slots]]
    busy = max(math.floor(min([len(machine.cpus), *machine.quotas.values()])), 1)
    width = request.cpus_per_run or 1
    of_cpus = f"this job has {busy} CPU{'s' * (busy > 1)}, and a run takes {width}"
    _require(request.slots or 1, busy // width, of_cpus)
    seats = _gpu_seats(request, wants_gpu)
    default = busy // width if request.cpus_per_run else min(len(machine.cores), busy)
    count = min(request.slots or default, runs, len(seats) or runs)
    if request.cpus_per_run:
        blocks = _blocks_of(machine.cores, width, count)
    else:
        blocks = [[cpu for core in cores for cpu in core] for cores in split_cores(machine.cores, count)]
    return [
        Slot(
            sorted(cpus) if machine.can_pin else None,
            min(len(cpus), busy // count),
            seats[index] if seats else [],
        )
        for index, cpus in enumerate(blocks)
    ]


def _blocks_of(cores: list[Core], width: int, count: int) -> list[list[int]]:
    """Where there is room, no two slots share a core."""
    roomy = [[cpu for core in part for cpu in core] for part in split_cores(cores, count)]
    if min(map(len, roomy)) >= width:
        return [cpus[:width] for cpus in roomy]
    cpus = [cpu for core in cores for cpu in core]
    return [cpus[index * width : (index + 1) * width] for index in range(count)]


def _gpu_seats(request: Request, wants_gpu: bool) -> list[list[str]]:
    """The GPUs of each possible slot. Runs fill different GPUs first."""
    gpus = visible_gpus()
    width = int(wants_gpu and bool(gpus)) if request.gpus_per_run is None else request.gpus_per_run
    if not width:
        return []
    groups = [gpus[start : start + width] for start in range(0, len(gpus) - width + 1, width)]
    seats = groups * (request.runs_per_gpu or 1)
    has = f"this job has {len(gpus)} GPU{'s' * (len(gpus) != 1)}, and a run takes {width}"
    _require(request.slots or 1, len(seats), f"{has} (see gpus_per_run and runs_per_gpu)")
    return seats


def visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")][:count] if named else [*map(str, range(count))]


def _require(wanted: int, room: int, reason: str) -> None:
    if wanted > room:
        raise ValueError(f"There is no room for {wanted} slot{'s' * (wanted > 1)}: {reason}.")
