"""What saves a test seconds where it is not the thing tested. `conftest.py` says which test gets which."""

import atexit
import functools
import gc
import logging
import os
import runpy
import subprocess
import sys
import traceback
import types
from importlib.metadata import PathDistribution

import torch
from lightning_fabric.utilities import rank_zero, registry

from rl_lightning.compiler import toolchain
from rl_lightning.samplers import process, reaper, worker_main


def read_installed_packages_once():
    """Each Trainer would read the entry points of all of them again, and each run's record their versions."""
    registry.entry_points = functools.cache(registry.entry_points)
    read, known = PathDistribution.metadata.fget, {}

    def metadata(package):
        if package._path not in known:
            known[package._path] = read(package)
        return known[package._path]

    PathDistribution.metadata = property(metadata)


def build_without_optimising(patch):
    patch.setattr(toolchain, "_FLAGS", [flag.replace("-O2", "-O0") for flag in toolchain._FLAGS])


def start_no_reaper(patch):
    """It is an interpreter of its own for each run, and has work only if that run is killed or hangs."""
    patch.setattr(reaper.Reaper, "start", lambda self: None)


def can_fork():
    """A fork cannot use CUDA once its parent has, and with a GPU autograd has threads."""
    return sys.platform == "linux" and not torch.cuda.is_available()


def fork_workers(patch):
    """They are real processes, which get all their work by message as usual, but need not import torch."""

    def start(command, **settings):
        return subprocess.Popen(command, **settings | _in_a_fork(serve, command, settings))

    def serve(command):
        sys.argv = ["-c", *command[3:-1]]
        worker_main.main()

    patch.setattr(process, "subprocess", types.SimpleNamespace(**vars(subprocess) | {"Popen": start}))


def fork_programs(patch):
    """So too for `python script.py` and `python -m module`, whether a test, a sweep or a rank starts them."""

    class Popen(subprocess.Popen):
        def __init__(self, args, **settings):
            words = [str(word) for word in args if word != "-u"]
            if words[0] == sys.executable and (words[1] == "-m" or words[1].endswith(".py")):
                settings |= _in_a_fork(_run_program, words, settings)
            super().__init__(args, **settings)

    if can_fork():
        patch.setattr(subprocess, "Popen", Popen)


def _run_program(command):
    if command[1] == "-m":
        sys.argv = command[2:]
        runpy.run_module(command[2], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command[1:]
        runpy.run_path(os.path.abspath(command[1]), run_name="__main__")


def _in_a_fork(run, command, settings):
    """Arguments with which `Popen` calls `run(command)` in the new process, and never gets to its exec."""

    def main():
        status = 1
        try:
            _start_afresh({0, 1, 2, *settings.get("pass_fds", ())}, settings.get("env"))
            run(command)
            status = 0
        except SystemExit as stop:
            status = stop.code or 0
            if not isinstance(status, int):
                print(status, file=sys.stderr)
                status = 1
        except BaseException:
            traceback.print_exc()
        finally:
            atexit._run_exitfuncs()
            os._exit(status)

    return {"preexec_fn": main}


def _start_afresh(descriptors, environment):
    gc.freeze()  # Or the test's garbage might close a descriptor whose number has been given out again.
    atexit._clear()
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - descriptors:
        os.closerange(descriptor, descriptor + 1)
    if environment is not None:
        environment = dict(environment)
        os.environ.clear()
        os.environ.update(environment)
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0  # As Lightning does when it is imported.
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(write_through=True)
    for logger in logging.root.manager.loggerDict.values():
        logger.handlers, logger.propagate = [], True
    logging.root.handlers = [logging.StreamHandler()]
