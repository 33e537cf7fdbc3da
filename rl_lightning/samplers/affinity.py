"""Which CPU each worker runs on."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import psutil

from rl_lightning.core import checks

Affinity = str | Sequence[int] | None

_MOST_SHARERS = 64


def allowed_cpus() -> list[int] | None:
    """The CPUs that this job may use, or None where processes cannot be pinned (macOS)."""
    process = psutil.Process()
    return sorted(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else None


def check_affinity(affinity: Any) -> Affinity:
    if affinity is None or (isinstance(affinity, str) and affinity == "auto"):
        return affinity
    if isinstance(affinity, str) or not hasattr(affinity, "__len__") or not len(affinity):
        raise ValueError(f"affinity must be 'auto', None or a list of CPUs such as [0, 1], not {affinity!r}.")
    return [checks.count("Each CPU in affinity", cpu, minimum=0) for cpu in affinity]


def usable_cpus(affinity: Affinity) -> list[int]:
    allowed = allowed_cpus()
    if affinity is None or isinstance(affinity, str):
        return allowed or list(range(os.cpu_count() or 1))
    if allowed is not None and not set(affinity) <= set(allowed):
        raise ValueError(f"affinity={list(affinity)} names CPUs outside this job's allowed set, {allowed}.")
    return list(affinity)


class CpuClaims:
    """Hands out the CPUs that the fewest workers are on, counting those of other runs and ranks.

    A claim is a lock on a file, which the system drops however its process ends.
    """

    def __init__(self, affinity: Affinity) -> None:
        self._cpus = usable_cpus(affinity) if affinity is not None and allowed_cpus() else []
        self._locks: list[IO[bytes]] = []
        self._taken = 0

    def take(self) -> int | None:
        """The CPU for one more worker, or None to leave it unpinned."""
        if not self._cpus:
            return None
        self._taken += 1
        with contextlib.suppress(OSError):  # Without a folder for the locks, runs cannot see each other.
            for sharers in range(_MOST_SHARERS):
                for cpu in self._cpus:
                    if self._lock(f"cpu{cpu}.{sharers}"):
                        return cpu
        return self._cpus[(self._taken - 1) % len(self._cpus)]

    def release(self) -> None:
        while self._locks:
            self._locks.pop().close()

    def _lock(self, name: str) -> bool:
        import fcntl  # Not on Windows, which must still be able to import this file.

        folder = Path(tempfile.gettempdir(), f"rl_lightning-{os.getuid()}-{os.uname().nodename}")
        folder.mkdir(mode=0o700, exist_ok=True)
        file = os.fdopen(os.open(folder / name, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return False
        self._locks.append(file)
        return True
