"""A worker process, from the inside."""

import contextlib
import faulthandler
import fcntl
import gc
import logging
import os
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

from rl_lightning.core.log import logger
from rl_lightning.samplers.heartbeat import adopt_heartbeat, show_progress
from rl_lightning.samplers.process import pickle_message

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def main() -> None:
    channel, lifeline, heartbeat, crash_log = map(int, sys.argv[1:])
    del sys.argv[1:]
    _handle_signals(crash_log)
    _die_with_parent(lifeline)
    logger.setLevel(logging.ERROR)  # The learner says everything once.
    logger.getChild("restarts").setLevel(logging.WARNING)  # It does not see a worker's own workers.
    if sys.platform == "linux":
        # Or a worker that the learner wakes would take its CPU before it has woken the others.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    import torch

    gc.freeze()  # What has been imported is never garbage, and searching it is slow.
    gc.enable()
    torch.set_num_threads(1)
    adopt_heartbeat(heartbeat)
    _serve(Connection(channel))
    sys.stdout.flush()
    sys.stderr.flush()


def _serve(connection: Connection) -> None:
    target: Any = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = connection.recv_bytes()
            try:
                method, args = pickle.loads(request)
                show_progress()
                if method == "create":
                    target, result = args[0](*args[1:]), None
                else:
                    result = getattr(target, method)(*args)
                reply = pickle_message((None, result))
            except BaseException as error:  # An env's `sys.exit` too.
                failure = f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}"
                reply = pickle_message((failure, None))
            connection.send_bytes(reply)
    if hasattr(target, "close"):
        target.close()


def _handle_signals(crash_log: int) -> None:
    faulthandler.enable(crash_log)
    faulthandler.register(signal.SIGUSR2, crash_log)
    # A scheduler signals every process of a job, and the learner decides when to stop. These are handlers
    # rather than SIG_IGN, which an env's own children would inherit and so become impossible to terminate.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    os.register_at_fork(after_in_child=lambda: [signal.signal(n, signal.SIG_DFL) for n in _STOP_SIGNALS])


def _die_with_parent(lifeline: int) -> None:
    """Have Linux kill this process group when the learner's end of a pipe closes, even in a hung env.

    Elsewhere a worker ends when it next reads or writes its connection.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, getattr(fcntl, "F_SETSIG", 10), signal.SIGKILL)  # Named from Python 3.11.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
