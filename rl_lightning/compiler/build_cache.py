"""Where built libraries are kept. Loading one runs its code, so it must be whole and the user's alone."""

import hashlib
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PRIVATE = 0o700
_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH


def location() -> Path:
    chosen = os.environ.get("RL_LIGHTNING_CACHE")
    return Path(chosen).absolute() if chosen else _default_location()


def prepare(folder: Path) -> Path:
    """Makes the folder if need be, and returns its real path. Raises `OSError` if it is of no use."""
    for each in [*reversed(folder.parents), folder]:
        if not each.is_dir():
            each.mkdir(_PRIVATE, exist_ok=True)
    # A folder that the user has named may serve other ends too, so its mode is not ours to change.
    if folder == _default_location() and not folder.is_symlink():
        with suppress(OSError):  # A read-only cache can still be read.
            if _is_owned(folder.stat()):
                folder.chmod(_PRIVATE)
    return trusted(folder)


def trusted(folder: Path) -> Path:
    """Its real path. Raises `PermissionError` if anybody but the user and root could change what it holds."""
    folder = folder.resolve()
    if sys.platform == "win32":  # Its modes say nothing of other users.
        return folder
    for parent in reversed(folder.parents):
        status = parent.lstat()
        # In a sticky folder, such as /tmp, only its owner can replace an entry.
        is_open = status.st_mode & _WRITABLE_BY_OTHERS and not status.st_mode & stat.S_ISVTX
        if is_open or not (status.st_uid == 0 or _is_owned(status)):
            raise PermissionError(f"other users can write to {parent}")
    if not _is_private(folder.lstat()):
        raise PermissionError(f"other users can write to {folder}")
    return folder


def libraries(folder: Path, key: str) -> Iterator[Path]:
    """Those stored under `key` that are safe to load. A cut-off one would end the process with SIGBUS."""
    for path in folder.glob(f"{key}-*.so"):
        try:
            status = path.lstat()
            is_sound = stat.S_ISREG(status.st_mode) and _is_private(status) and path.name == _name(path, key)
        except OSError:
            continue
        if is_sound:
            yield path


def store(built: Path, folder: Path, key: str) -> Path:
    """Moves a library into the folder in one step, since other processes may be looking for it."""
    built.chmod(_PRIVATE)
    return built.replace(folder / _name(built, key))


def _name(library: Path, key: str) -> str:
    checksum = hashlib.sha256(key.encode() + library.read_bytes()).hexdigest()
    return f"{key}-{checksum[:32]}.so"


def _default_location() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rl_lightning").absolute()


def _is_owned(status: os.stat_result) -> bool:
    return sys.platform == "win32" or status.st_uid == os.geteuid()


def _is_private(status: os.stat_result) -> bool:
    return sys.platform == "win32" or (_is_owned(status) and not status.st_mode & _WRITABLE_BY_OTHERS)
