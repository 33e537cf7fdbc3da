"""A quicker start and end for the command."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def heavy_imports() -> Iterator[None]:
    """PyTorch and Lightning make a great many objects that live for ever. Searching them for garbage, while
    they load and again at exit, takes a third of a short process's time."""
    if "torch" in sys.modules or not gc.isenabled():  # Then this is some other program's process.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
