"""The control groups through which Linux limits this job."""

from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_OWN = Path("/proc/self/cgroup")


def folders(controller: str) -> Iterator[tuple[int, Path]]:
    """This process's group and those above it, each with its cgroup version. Not all of them exist."""
    lines = _OWN.read_text().splitlines() if _OWN.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            version, root = (1, _ROOT / controller) if controllers else (2, _ROOT)
            own = Path(path.lstrip("/"))
            yield from ((version, root / part) for part in (own, *own.parents))
