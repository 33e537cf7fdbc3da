"""Keeps the workers of different runs off each other's CPUs."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

_MOST_SHARERS = 64


class CpuClaims:
    """Hands out the CPUs that the fewest workers are on, counting those of other runs.

    A claim is a lock on a file, which the system drops however its process ends.
    """

    def __init__(self) -> None:
        self._locks: list[IO[bytes]] = []
        self._taken = 0

    def take(self, cpus: Sequence[int]) -> int:
        """The CPU for one more worker. Of those that are equally used, it is the first."""
        self._taken += 1
        with contextlib.suppress(OSError):  # Without a folder for the locks, runs cannot see each other.
            for sharers in range(_MOST_SHARERS):
                for cpu in cpus:
                    if self._lock(f"cpu{cpu}.{sharers}"):
                        return cpu
        return cpus[(self._taken - 1) % len(cpus)]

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
