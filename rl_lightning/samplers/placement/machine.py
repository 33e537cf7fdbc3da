"""What this process may use of its machine: the real topology, within the job's allocation."""

import contextlib
import math
import os
import platform
from pathlib import Path
from typing import NamedTuple

import psutil

from rl_lightning.core import cgroups

_CPUS = Path("/sys/devices/system/cpu")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

Core = tuple[int, ...]
"""The CPUs, or hyperthreads, of one physical core."""


class Machine(NamedTuple):
    name: str
    """Equal for processes that share CPUs, even from different containers."""
    cores: list[Core]
    """The allowed CPUs, socket by socket."""
    quotas: dict[str, float]
    """Limits on the number of busy CPUs. Processes that have the same key share that limit."""
    can_pin: bool = True

    @property
    def cpus(self) -> list[int]:
        return sorted(cpu for core in self.cores for cpu in core)


def this_machine() -> Machine:
    allowed = allowed_cpus()
    cores: dict[tuple[int, int], list[int]] = {}
    for cpu in allowed or range(os.cpu_count() or 1):
        cores.setdefault(_locate(cpu), []).append(cpu)
    return Machine(
        _BOOT_ID.read_text() if _BOOT_ID.exists() else platform.node(),
        [tuple(cores[place]) for place in sorted(cores)],
        _cgroup_quotas() | _slurm_quotas(),
        can_pin=allowed is not None,
    )


def allowed_cpus() -> list[int] | None:
    """Those that a cpuset, `taskset` or `srun` leaves, or None where processes cannot be pinned (macOS)."""
    process = psutil.Process()
    return sorted(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else None


def _locate(cpu: int) -> tuple[int, int]:
    """Its socket, and the first CPU of its core."""
    try:
        socket, siblings = (
            (_CPUS / f"cpu{cpu}" / "topology" / name).read_text()
            for name in ("physical_package_id", "thread_siblings_list")
        )
        return int(socket), int(siblings.replace("-", ",").split(",")[0])
    except (OSError, ValueError):
        return 0, cpu


def _cgroup_quotas() -> dict[str, float]:
    quotas = {}
    for version, folder in cgroups.folders("cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):  # No such group here, or its quota is "max".
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            quotas[f"cgroup {folder.stat().st_ino}"] = quota / period if quota > 0 else math.inf
    return quotas


def _slurm_quotas() -> dict[str, float]:
    """A cluster need not enforce what it has granted."""
    names = {"SLURM_CPUS_ON_NODE": "job", "SLURM_CPUS_PER_TASK": f"task {os.environ.get('SLURM_PROCID')}"}
    return {key: int(os.environ[name]) for name, key in names.items() if os.environ.get(name, "").isdecimal()}
