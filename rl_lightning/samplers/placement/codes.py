"""rlpyt's affinity codes, such as `0slt_8cpu_2gpu`: one run's slot of a machine that several runs share."""

import re
from collections.abc import Sequence
from typing import Any

from rl_lightning.core import checks
from rl_lightning.samplers.placement.machine import Core, Machine
from rl_lightning.samplers.placement.plan import Placement, split_cores
from rl_lightning.samplers.process import Cpus

_FLAGS = ("ass", "oss", "alt", "saf")
_AT_LEAST_ONE = ("cpu", "cpr", "cxg", "gpr", "cpw", "skt")
_KEYS = sorted([*_FLAGS, *_AT_LEAST_ONE, "slt", "gpu", "hto", "res", "sgr"])
_TOKEN = re.compile(r"([0-9]{1,9})([a-z]+)")


class AffinityCode:
    """Whatever does not depend on the machine is checked here, and the rest in `place`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._values = values = self._parse()
        self.is_async, self.alternates = bool(values.get("ass")), bool(values.get("alt"))
        self._slot, self._gpus = values.get("slt", 0), values.get("gpu", 0)
        self.ranks = values.get("gpr", 1 if self._gpus else None)
        """None where the code leaves it to the Trainer."""
        self.gpus: list[int] = []
        """The learner's of each rank."""
        self.sampler_gpus: list[int] = []
        if self._gpus:
            self._deal_gpus()
        elif needless := [key for key in ("sgr", "oss") if values.get(key)]:
            raise self.refuse(f"has {needless[0]}, but no GPU. Add gpu, or leave it out")

    def refuse(self, problem: str) -> ValueError:
        return ValueError(f"The affinity code {self.text!r} {problem}.")

    def place(self, machine: Machine, rank: int, ranks: int) -> Placement:
        """For one of the `ranks` on `machine`. Every worker that the slot has room for is listed."""
        cores = self._cores_of_rank(machine, rank, ranks)
        kept, width = self._values.get("res", int(self.is_async)), self._values.get("cpw", 1)
        learner = _cpus(cores[:kept] if self.is_async and kept else cores)
        groups = [cores[start : start + width] for start in range(kept, len(cores) - width + 1, width)]
        if not groups:
            raise self.refuse(
                f"leaves no worker a core: a rank has {len(cores)}, its learner keeps {kept} (res), and a "
                f"worker takes {width} (cpw). Lower those, or give it more cores"
            )
        workers: list[Cpus] = [_cpus(group) for group in groups]
        if self.alternates:  # Each half has its own hyperthreads, if there are any.
            workers = [tuple(core[side] for core in group) for side in (0, -1) for group in groups]
        threads = kept if self.is_async and kept else len(cores)
        if not (self._values.get("saf", 1) and machine.can_pin):
            return Placement(None, [None] * len(workers), None, threads)
        return Placement(learner, workers, _cpus(cores[kept:]), threads)

    def every_slot(self, machine: Machine) -> list[str]:
        """The code of each run that the machine has room for."""
        if "slt" in self._values:
            raise self.refuse("names one slot, but a sweep fills them all. Leave out slt")
        self.place(machine, 0, self.ranks or 1)
        cores = len(self._cores(machine))
        count = self._slots if self._gpus else cores // self._values.get("cpr", cores)
        return [f"{slot}slt_{self.text}" for slot in range(count)]

    def _parse(self) -> dict[str, int]:
        values: dict[str, int] = {}
        for token in self.text.split("_"):
            if not (match := _TOKEN.fullmatch(token)):
                raise ValueError(
                    "affinity must be 'auto', None, a list of CPUs such as [0, 1] or a code such as "
                    f"'0slt_4cpu_0gpu', not {self.text!r}."
                )
            number, key = int(match[1]), checks.choice(f"Each key of affinity={self.text!r}", match[2], _KEYS)
            if key in values:
                raise self.refuse(f"has {key} twice")
            if (key in _FLAGS and number > 1) or (key in _AT_LEAST_ONE and number < 1):
                raise self.refuse(f"has {token}, but {key} must be {'0 or 1' if number else 'at least 1'}")
            values[key] = number
        return values

    def _deal_gpus(self) -> None:
        ranks, runs_per_gpu = self._values.get("gpr", 1), self._values.get("cxg", 1)
        sampling = 0 if self._values.get("oss") else self._values.get("sgr", 0)
        if sampling > ranks:
            raise self.refuse(f"has {sampling} sampler GPUs (sgr), but each of its {ranks} ranks acts on one")
        if not (groups := self._gpus // (ranks + sampling)):
            raise self.refuse(f"gives a run {ranks + sampling} GPUs (gpr and sgr), of {self._gpus} in all")
        self._slots = groups * runs_per_gpu
        self._require_slot(self._slots)
        turn, group = divmod(self._slot, groups)  # Runs fill different GPUs first.
        self._block = group * runs_per_gpu + turn
        own = list(range(group * (ranks + sampling), (group + 1) * (ranks + sampling)))
        self.gpus = own[:ranks]
        self.sampler_gpus = self.gpus if self._values.get("oss") else own[ranks:]

    def _require_slot(self, slots: int) -> None:
        if self._slot >= slots:
            raise self.refuse(f"asks for slot {self._slot}, but the last slot is {slots - 1}")

    def _cores_of_rank(self, machine: Machine, rank: int, ranks: int) -> list[Core]:
        cores = self._cores(machine)
        size = len(cores) // self._slots if self._gpus else self._values.get("cpr", len(cores))
        if not ranks <= size <= len(cores):
            raise self.refuse(
                f"gives a run {size} of {len(cores)} cores, for {ranks} rank{'s' * (ranks > 1)}"
            )
        if not self._gpus:
            self._require_slot(len(cores) // size)
        block = self._block if self._gpus else self._slot
        return split_cores(cores[block * size : (block + 1) * size], ranks)[rank]

    def _cores(self, machine: Machine) -> list[Core]:
        """The `cpu` cores of the code, which are numbered within the job's allowed set."""
        allowed, offset = machine.cpus, self._values.get("hto")
        cores = machine.cores
        if offset:
            cores = [
                (allowed[index], allowed[index + offset])
                for index in range(min(offset, len(allowed) - offset))
            ]
        elif offset == 0:
            cores = [(cpu,) for cpu in allowed]
        count, sockets = self._values.get("cpu", len(cores)), self._values.get("skt", 1)
        if not 0 < count <= len(cores):
            counted = "" if offset is None else f" with {offset}hto"
            raise self.refuse(
                f"needs {count or 'more'} cores, but this job's CPUs, {allowed}, make {len(cores)}{counted}"
            )
        if count % sockets:
            raise self.refuse(f"has {count} cores, which {sockets} sockets cannot share evenly")
        stride = count // sockets if offset == 0 else len(cores) // sockets
        return [
            cores[socket * stride + index] for socket in range(sockets) for index in range(count // sockets)
        ]


def _cpus(cores: Sequence[Core]) -> tuple[int, ...]:
    return tuple(sorted(cpu for core in cores for cpu in core))


def check_affinity(affinity: Any) -> "str | list[int] | AffinityCode | None":
    if affinity is None or (isinstance(affinity, str) and affinity == "auto"):
        return affinity
    if isinstance(affinity, str) or not hasattr(affinity, "__len__") or not len(affinity):
        return AffinityCode(str(affinity))
    return [checks.count("Each CPU in affinity", cpu, minimum=0) for cpu in affinity]
