"""Builds C++ source into a library, and loads it."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from rl_lightning.compiler import build_cache
from rl_lightning.core.log import logger

# No fast-math: NaNs and infinities must behave as they do in PyTorch.
_FLAGS = ["-std=c++17", "-O2", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-fPIC", "-shared"]
_HEADERS = ("thread_pool.h", "kernels.h", "products.h", "rows.h")
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_TARGET = ["-march=native", "-mprefer-vector-width=512"] if _IS_X86 else []


class BuildError(Exception):
    pass


def build(source: str) -> ctypes.CDLL:
    """A source that this process has loaded already costs only a look-up."""
    library = _build(source, os.environ.get("CXX", ""), (*_FLAGS, *_TARGET), build_cache.location())
    library.run.argtypes = [ctypes.c_char_p, ctypes.c_longlong, ctypes.c_void_p, ctypes.c_longlong]
    return library


@functools.cache  # Unbounded, since ctypes never unloads a library anyway.
def _build(source: str, compiler: str, flags: tuple[str, ...], folder: Path) -> ctypes.CDLL:
    command = [*_find_compiler(compiler), *flags]
    source = "".join((Path(__file__).parent / name).read_text() for name in _HEADERS) + source
    # The processor is part of the key, since a cluster's machines often share a home folder.
    key = hashlib.sha256(repr((command, _processor(), source)).encode()).hexdigest()[:32]
    try:
        cache = build_cache.prepare(folder)
        for library in build_cache.libraries(cache, key):
            return ctypes.CDLL(str(library))
        workspace = tempfile.TemporaryDirectory(dir=cache)
    except OSError as error:  # A read-only or shared home costs only the caching.
        _warn_once(folder, error.strerror or str(error))
        cache, workspace = None, tempfile.TemporaryDirectory()
    with workspace:
        try:
            built = build_cache.trusted(Path(workspace.name)) / "built.so"
            _run([*command, "-x", "c++", "-", "-o", str(built)], source)
            return ctypes.CDLL(str(build_cache.store(built, cache or built.parent, key)))
        except OSError as error:
            raise BuildError(f"the C++ compiler could not be used ({error})") from error


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    logger.warning(
        f"Builds are not cached in {folder} ({reason}). "
        "Set RL_LIGHTNING_CACHE to a folder that only you can write to."
    )


def compiler_problem() -> str | None:
    """Why nothing can be built on this machine, or None if all is well."""
    try:
        build("")
    except BuildError as error:
        return str(error)
    return None


def _run(command: list[str], source: str) -> None:
    finished = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    if finished.returncode:
        errors = [line for line in finished.stderr.splitlines() if "error" in line]
        raise BuildError(f"the C++ compiler failed ({errors[0] if errors else command[0]})")


def _find_compiler(setting: str) -> list[str]:
    chosen = shlex.split(setting)
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError("no C++ compiler was found (install g++ or clang++, or set CXX)")


@functools.cache
def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        return f"{platform.platform()} {platform.node()}"
    features = [line for line in lines if line.startswith(("model", "flags", "Features"))]
    return repr((platform.libc_ver(), features))
