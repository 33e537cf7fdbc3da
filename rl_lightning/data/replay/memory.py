"""Whether a replay fits. Its pages are taken as it fills, so without this a run would die hours in."""

from rl_lightning.core import memory


def require_memory(needed: int, capacity: int, ranks_per_machine: int) -> None:
    """Shared replay is counted the same: its memory has no cap of its own."""
    available = memory.available_bytes() // ranks_per_machine
    if needed > available:
        share = f" to each of this machine's {ranks_per_machine} ranks" if ranks_per_machine > 1 else ""
        raise ValueError(
            f"replay_capacity={capacity:,} needs {memory.show_bytes(needed)} of memory, but "
            f"{memory.show_bytes(available)} are available{share}. Lower replay_capacity to under "
            f"{capacity * available // needed:,}, make the observations smaller, or ask for more memory."
        )
