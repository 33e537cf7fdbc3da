"""Files that are written whole or not at all, and folders that one process has to itself."""

import contextlib
import errno
import itertools
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def replacing(path: Path, is_private: bool = False) -> Iterator[Path]:
    """A sibling file to write, which then takes the place of `path` in one step.

    Args:
        is_private: no other user can read it, at any time.
    """
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_private:
            partial.touch(0o600)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        os.replace(partial, path)
    except Exception as error:
        if (cause := lack_of_room(error)) is None:
            raise
        raise OSError(
            cause.errno,
            f"There is no room to write {path} ({cause.strerror}). What was saved before is whole: free some "
            "space, and resume.",
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def lack_of_room(error: BaseException | None) -> OSError | None:
    """The full disk behind an error, if that is its cause. `torch.save` hides it behind one of its own."""
    while error is not None and not (isinstance(error, OSError) and error.errno in _NO_ROOM):
        error = error.__context__
    return error


def remove_partials(folder: Path) -> None:
    """Those that a process left when it was killed in mid-write."""
    for path in folder.glob(f".*.{'[0-9a-f]' * 8}.partial"):
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def holding(folder: Path, refusal: str) -> Iterator[None]:
    """Keeps a second holder out. The system lets go however this process ends."""
    for _ in range(5):  # `is_held` takes the lock for a moment.
        with _lock(folder, is_exclusive=True) as is_taken:
            if not is_taken:
                yield
                return
        time.sleep(0.05)
    raise ValueError(refusal)


def is_held(folder: Path) -> bool | None:
    """None where that cannot be known."""
    with _lock(folder, is_exclusive=False) as is_taken:
        return is_taken


@contextlib.contextmanager
def _lock(folder: Path, is_exclusive: bool) -> Iterator[bool | None]:
    is_taken = None
    with contextlib.ExitStack() as stack:
        if os.name == "posix":
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, (fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                is_taken = False
                stack.callback(_unlock, descriptor, os.getpid())
            except BlockingIOError:
                is_taken = True
            except OSError:  # Some network file systems have no locks.
                pass
        yield is_taken


def _unlock(descriptor: int, holder: int) -> None:
    """Closing would not do while a forked child has the descriptor too. Nor may that child let go."""
    import fcntl

    if os.getpid() == holder:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def find_checkpoint(path: str | os.PathLike[str]) -> Path:
    """The file itself, or the last one of a run's or a snapshot's folder."""
    path = Path(path).expanduser()
    for place in (path, path / "last.ckpt", path / "snapshots" / "last.ckpt"):
        if place.is_file():
            return place
    raise FileNotFoundError(f"There is no checkpoint file at {path}.")


def first_unused(numbered: Callable[[int], Path]) -> Path:
    """Counting from 1."""
    return next(path for path in map(numbered, itertools.count(1)) if not path.exists())


def make_writable_folder(folder: Path) -> None:
    """So that one that cannot be written fails before training, not after."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def names_a_checkpoint(encoder: object) -> bool:
    """Whether an `encoder=` does, and not a factory."""
    if isinstance(encoder, Mapping):
        return "class_path" not in encoder and bool({"path", "frozen", "whole"} & set(encoder))
    if isinstance(encoder, str):  # Not an import path.
        return encoder.endswith(".ckpt") or "/" in encoder or os.sep in encoder or os.path.isdir(encoder)
    return isinstance(encoder, os.PathLike)
