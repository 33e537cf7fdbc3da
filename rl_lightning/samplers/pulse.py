"""A counter in shared memory, by which a worker shows the process that waits for it that it does not hang."""

from typing import Any

from rl_lightning.core.shared_memory import map_arrays

_own: Any = [0]


def map_pulse(descriptor: int) -> Any:
    return map_arrays(descriptor, {"pulse": ((1,), "int64")})["pulse"].data


def adopt_pulse(descriptor: int) -> None:
    global _own
    _own = map_pulse(descriptor)


def show_progress() -> None:
    _own[0] += 1


def own_progress() -> int:
    return _own[0]
