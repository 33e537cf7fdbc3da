"""A run of a sweep: `rl-lightning` on its slot's CPUs, which stops when the sweep says so or dies."""

import os
import signal
import threading
import time

import psutil

from rl_lightning.experiments.cli import main
from rl_lightning.experiments.sweeps.process import CPUS, GRACE_SECONDS


def _await_word(lifeline: int) -> None:
    os.read(lifeline, 1)
    if os.name != "posix":
        signal.raise_signal(signal.SIGTERM)
        return
    os.killpg(0, signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _settle() -> None:
    """Before any library starts its threads, which would keep the CPUs that they were born with."""
    if cpus := os.environ.pop(CPUS, None):
        psutil.Process().cpu_affinity([int(cpu) for cpu in cpus.split(",")])
    if os.name == "posix":  # Ray's processes have these blocked.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, signal.SIGUSR1})
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_await_word, args=(lifeline,), daemon=True).start()


if __name__ == "__main__":
    if "LOCAL_RANK" not in os.environ:  # Lightning starts further ranks with this same command.
        _settle()
    main()
