"""Builds C++ source into a library, and caches it on disk."""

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

# No fast-math: NaNs and infinities must behave as they do in PyTorch.
_FLAGS = ["-std=c++17", "-O2", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-fPIC", "-shared"]
_HEADERS = ("running.h", "kernels.h", "products.h", "rows.h")
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_TARGET = ["-march=native", "-mprefer-vector-width=512"] if _IS_X86 else []


class BuildError(Exception):
    pass


def build(source: str) -> ctypes.CDLL:
    """A source that this process has loaded already costs only a look-up."""
    return _build(source, os.environ.get("CXX", ""), (*_FLAGS, *_TARGET), _cache_folder())


@functools.cache  # Unbounded, since ctypes never unloads a library anyway.
def _build(source: str, compiler: str, flags: tuple[str, ...], folder: Path) -> ctypes.CDLL:
    command = [*_find_compiler(compiler), *flags]
    source = "".join((Path(__file__).parent / name).read_text() for name in _HEADERS) + source
    # The processor is part of the key, since a cluster's machines often share a home folder.
    digest = hashlib.sha256(repr((command, _processor(), source)).encode()).hexdigest()
    cached = folder / f"{digest[:32]}.so"
    try:
        return ctypes.CDLL(str(cached))
    except OSError:
        pass
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        workspace = tempfile.TemporaryDirectory(dir=cached.parent)
    except OSError:  # A read-only home costs only the caching.
        workspace = tempfile.TemporaryDirectory()
        cached = Path(workspace.name, cached.name)
    with workspace:
        built = Path(workspace.name, "built.so")
        try:
            _run([*command, "-x", "c++", "-", "-o", str(built)], source)
            with built.open("rb") as file:
                os.fsync(file.fileno())  # Loading a cut-off library would crash every later run.
            os.replace(built, cached)
            return ctypes.CDLL(str(cached))
        except OSError as error:
            raise BuildError(f"the C++ compiler could not be used ({error})") from error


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


def _cache_folder() -> Path:
    if chosen := os.environ.get("RL_LIGHTNING_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rl_lightning").absolute()


@functools.cache
def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        return f"{platform.platform()} {platform.node()}"
    features = [line for line in lines if line.startswith(("model", "flags", "Features"))]
    return repr((platform.libc_ver(), features))
