"""Whether a replay fits. Its pages are taken as it fills, so without this a run would die hours in."""

from collections.abc import Iterator

import psutil

from rl_lightning.core import cgroups

# By cgroup version: the limit, the use, and the part of the use that is only a cache of files.
_NAMES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    2: ("memory.max", "memory.current", "inactive_file"),
}


def require_memory(needed: int, capacity: int, ranks_per_machine: int) -> None:
    """Shared replay is counted the same: its memory has no cap of its own."""
    available = available_bytes() // ranks_per_machine
    if needed > available:
        share = f" to each of this machine's {ranks_per_machine} ranks" if ranks_per_machine > 1 else ""
        raise ValueError(
            f"replay_capacity={capacity:,} needs {_show(needed)} of memory, but {_show(available)} are "
            f"available{share}. Lower replay_capacity to under {capacity * available // needed:,}, make the "
            "observations smaller, or ask for more memory."
        )


def available_bytes() -> int:
    """The least that the machine, the job's control groups and the address-space limit leave."""
    room = [psutil.virtual_memory().available, *_room_in_cgroups()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            room.append(limit - process.memory_info().vms)
    return max(min(room), 0)


def _room_in_cgroups() -> Iterator[int]:
    for version, folder in cgroups.folders("memory"):
        limit, use, cache = _NAMES[version]
        try:
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            used = int((folder / use).read_text()) - int(counts.get(cache, 0))
            yield int((folder / limit).read_text()) - used
        except (OSError, ValueError):  # No such group here, or its limit is "max".
            continue


def _show(count: int) -> str:
    return f"{count:,} bytes ({count / 1e9:,.1f} GB)"
