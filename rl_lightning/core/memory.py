"""How much memory this process can still take."""

from collections.abc import Iterator

import psutil

from rl_lightning.core import cgroups

# By cgroup version: the limit, the use, and the part of the use that is only a cache of files.
_NAMES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    2: ("memory.max", "memory.current", "inactive_file"),
}


def available_bytes() -> int:
    """The least that the machine, the job's control groups and the address-space limit leave."""
    room = [psutil.virtual_memory().available, *_room_in_cgroups()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            room.append(limit - process.memory_info().vms)
    return max(min(room), 0)


class MemoryBudget:
    """The share of one of this machine's `ranks` in what is available now."""

    def __init__(self, ranks: int) -> None:
        self._bytes = available_bytes() // ranks
        self._whose = f" to each of this machine's {ranks} ranks" if ranks > 1 else ""

    def require(self, needed: int, what: str, mend: str) -> None:
        if needed > self._bytes:
            raise ValueError(
                f"{what} needs at least {show_bytes(needed)} of memory, but {show_bytes(self._bytes)} are "
                f"available{self._whose}. {mend}, or ask for more memory."
            )


def _room_in_cgroups() -> Iterator[int]:
    for version, folder in cgroups.folders("memory"):
        limit, use, cache = _NAMES[version]
        try:
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            used = int((folder / use).read_text()) - int(counts.get(cache, 0))
            yield int((folder / limit).read_text()) - used
        except (OSError, ValueError):  # No such group here, or its limit is "max".
            continue


def show_bytes(count: int) -> str:
    return f"{count:,} bytes ({min(count, 10**300) / 1e9:,.1f} GB)"
