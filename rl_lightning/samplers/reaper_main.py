"""The reaper, from the inside. It does what a learner cannot: act when that is dead or frozen."""

import contextlib
import math
import os
import select
import signal
import time
from collections.abc import Iterable

import psutil

from rl_lightning.samplers import hangs

_DUMP_SECONDS = 0.3


def main(learner: int, thread: int, stacks: int, marker: str, timeout: float | None) -> None:
    """Each line of the input is a sign of life, and may hold the id of a process that an env has started.

    Args:
        thread: the one of the learner's that calls envs.
        stacks: the file to which the learner writes its stacks on SIGURG.
        marker: an environment variable that the programs started during the run inherit.
    """
    poll, silent, unread = hangs.poll_seconds(timeout), 0.0, b""
    known: list[psutil.Process] = []
    try:
        while os.getppid() == learner or select.select([0], [], [], 0)[0]:
            if select.select([0], [], [], poll)[0]:
                if not (received := os.read(0, 2**16)):
                    break
                *lines, unread = (unread + received).split(b"\n")
                silent = 0.0
                for line in filter(None, lines):
                    with contextlib.suppress(psutil.Error):
                        known.append(psutil.Process(int(line)))
            elif timeout is not None and not _is_suspended(learner):
                silent += poll  # Polls are counted, since the reaper may be suspended too.
                if silent > timeout + hangs.GRACE_SECONDS:
                    silent = _end_if_hung(learner, thread, stacks, timeout, silent)
    finally:
        kill_families([*known, *_marked(marker)])


def kill_families(processes: Iterable[psutil.Process]) -> None:
    family = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            family |= {process, *process.children(recursive=True)}
    for process in family:
        with contextlib.suppress(psutil.Error):
            # Python's own helper removes what the others leave in shared memory, and then exits.
            if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                process.kill()


def _marked(marker: str) -> list[psutil.Process]:
    return [each for each in psutil.process_iter(["environ"]) if marker in (each.info["environ"] or ())]


def _is_suspended(learner: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(learner).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return True


def _end_if_hung(learner: int, thread: int, stacks: int, timeout: float, silent: float) -> float:
    """No Python has run in the learner for long. Returns how much of that silence still counts."""
    start = os.fstat(stacks).st_size
    os.kill(learner, signal.SIGURG)
    time.sleep(_DUMP_SECONDS)
    dumps = os.pread(stacks, 2**20, start).decode(errors="replace").split("\n\n")
    stack = next((each for each in dumps if f"{thread:x} " in each), "")
    inner, is_in_env, _ = stack.rpartition(hangs.ENV_CALLERS)
    limit = hangs.patience(inner, timeout) if is_in_env else math.inf
    if silent > limit and not select.select([0], [], [], 0)[0]:
        with contextlib.suppress(OSError):
            hangs.announce_end(hangs.describe_hang(timeout, stack))
        os.kill(learner, signal.SIGKILL)
    return 0.0 if limit == math.inf else silent
