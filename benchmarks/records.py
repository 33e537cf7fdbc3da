"""What the benchmarks last measured: a JSON file for each benchmark, with a line for each of its names."""

import json
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch
from filelock import FileLock

FOLDER = Path(__file__).with_name("measured")
PACKAGES = ("rl-lightning", "torch", "pytorch-lightning", "gymnasium")


def read(benchmark):
    path = FOLDER / f"{benchmark}.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def record(benchmark, name, results, packages=(), other_versions=None):
    """Replace the entry of this name alone. The file is whole at every moment, whatever kills the run."""
    entry = {
        "results": results,
        "machine": machine(),
        "commit": COMMIT,
        "versions": {"Python": platform.python_version()}
        | {package: metadata.version(package) for package in (*PACKAGES, *packages)}
        | (other_versions or {}),
    }
    FOLDER.mkdir(exist_ok=True)
    with FileLock(FOLDER / ".lock"):
        entries = sorted((read(benchmark) | {name: entry}).items())
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries)
        (partial := FOLDER / ".partial").write_text(f"{{\n{lines}\n}}\n", "utf-8")
        partial.replace(FOLDER / f"{benchmark}.json")


def machine():
    """The processor. A virtual machine hides its product name, but not its family and model."""
    name = platform.processor() or platform.machine()
    if (path := Path("/proc/cpuinfo")).exists():
        pairs = (line.partition(":") for line in path.read_text().splitlines())
        fields = {key.strip(): value.strip() for key, _, value in pairs}
        if "cpu family" in fields:
            name = f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} cores, {platform.system()}"


def _commit():
    """With a + if the library differs from it."""

    def git(*words):
        return subprocess.check_output(["git", *words], cwd=FOLDER.parent, text=True, stderr=subprocess.PIPE)

    try:
        is_changed = bool(git("status", "--porcelain", "../rl_lightning"))
        return git("rev-parse", "--short", "HEAD").strip() + "+" * is_changed
    except (OSError, subprocess.CalledProcessError):
        return None


COMMIT = _commit()  # Read now, since the tree may move on during a long run.
