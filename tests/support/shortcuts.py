"""What saves a test seconds where it is not the thing tested. A marker in `pyproject.toml` turns each off."""

import functools
import os
import subprocess
import sys
import types

from rl_lightning.compiler import toolchain
from rl_lightning.samplers import process, worker_main


def build_without_optimising(patch):
    patch.setattr(toolchain, "_FLAGS", [flag.replace("-O2", "-O0") for flag in toolchain._FLAGS])


def fork_workers(patch):
    """They are real processes, which get all their work by message as usual, but need not import torch."""
    patch.setattr(process, "subprocess", types.SimpleNamespace(**vars(subprocess) | {"Popen": _fork}))


def _fork(command, pass_fds, **settings):
    serve = functools.partial(_serve, command, {0, 1, 2, *pass_fds})
    return subprocess.Popen(command, pass_fds=pass_fds, preexec_fn=serve, **settings)


def _serve(command, kept):
    try:
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - kept:
            os.closerange(descriptor, descriptor + 1)
        sys.argv, sys.stdout, sys.stderr = ["-c", *command[3:-1]], sys.__stdout__, sys.__stderr__
        worker_main.main()
    finally:
        os._exit(0)
