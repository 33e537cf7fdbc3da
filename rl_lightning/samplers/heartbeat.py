"""A counter in shared memory, by which a worker shows the process that waits for it that it does not hang."""

from typing import Any

from rl_lightning.core.shared_memory import map_arrays

_own: Any = [0]


def map_heartbeat(descriptor: int) -> Any:
    return map_arrays(descriptor, {"heartbeat": ((1,), "int64")})["heartbeat"].data


def adopt_heartbeat(descriptor: int) -> None:
    global _own
    _own = map_heartbeat(descriptor)


def show_progress() -> None:
    _own[0] += 1


def own_progress() -> int:
    return _own[0]
