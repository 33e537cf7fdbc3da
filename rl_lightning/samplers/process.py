"""A worker process, from the learner's side: starting it, waiting for it, and making sure that it ends."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Sequence
from multiprocessing.connection import Pipe, wait
from typing import Any

import cloudpickle
import psutil

from rl_lightning.core.shared_memory import anonymous_file, map_arrays

PULSE_LAYOUT = {"pulse": ((1,), "int64")}

# A fresh interpreter: a fork is unsafe after threads or CUDA, and `spawn` would run the user's script again.
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop());"
    "from rl_lightning.samplers.serving import main; main()"
)
_THREAD_LIMITS = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "NUMBA")
_POLL_SECONDS = 0.1
_CLOSE_SECONDS = 5.0
# Importing from a cold disk is slow, and says nothing about whether the env hangs.
_START_SECONDS = 120.0


class WorkerError(RuntimeError):
    """A worker raised an error, died or hung."""


class WorkerProcess:
    """Runs the methods of one object in another process.

    Args:
        shared: file descriptors for the worker to inherit, under the same numbers.
    """

    def __init__(self, name: str, cpu: int | None = None, shared: Sequence[int] = ()) -> None:
        self.name = name
        self.connection, theirs = Pipe()
        self._crash_log = anonymous_file()
        lifeline, own_lifeline = os.pipe()
        with theirs, anonymous_file() as pulse, os.fdopen(lifeline, "rb"):
            self._pulse = map_arrays(pulse.fileno(), PULSE_LAYOUT)["pulse"]
            own = [theirs.fileno(), lifeline, pulse.fileno(), self._crash_log.fileno()]
            limits = {f"{library}_NUM_THREADS": "1" for library in _THREAD_LIMITS}
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *map(str, own), json.dumps(list(map(str, sys.path)))],
                pass_fds=[*own, *shared],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **limits, "VECLIB_MAXIMUM_THREADS": "1"},
                start_new_session=True,  # Out of reach of Ctrl-C, and one group with its env's children.
            )
        self._is_busy = False
        self._last_pulse, self._silent_seconds = 0, 0.0
        files = [self.connection, self._crash_log, os.fdopen(own_lifeline, "wb")]
        self._kill = weakref.finalize(self, _kill, self._process, files, os.getpid())
        self.pin(cpu)

    @property
    def progress(self) -> int:
        """How often the worker has shown progress since the last `send`."""
        return int(self._pulse[0]) - self._pulse_at_send

    def pin(self, cpu: int | None) -> None:
        self.cpu = cpu
        if cpu is not None:
            with contextlib.suppress(psutil.Error, OSError):
                psutil.Process(self._process.pid).cpu_affinity([cpu])

    def send(self, method: str, *args: Any) -> None:
        """Call a method, whose result `receive` then gives. "create" makes the object by `args[0](*rest)`."""
        self._is_busy, self._silent_seconds = True, 0.0
        self._pulse_at_send = int(self._pulse[0])
        with contextlib.suppress(ConnectionError):  # `receive` says how it died.
            self.connection.send_bytes(cloudpickle.dumps((method, args)))

    def take_reply(self) -> Any:
        try:
            failure, result = pickle.loads(self.connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise self._death() from None
        self._is_busy = False
        if failure:
            raise WorkerError(f"{self.name} failed: {failure}")
        return result

    def check_health(self, waited: float, timeout: float | None) -> None:
        if self._process.poll() is not None and not self.connection.poll():
            raise self._death()
        pulse = int(self._pulse[0])
        self._silent_seconds = self._silent_seconds + waited if pulse == self._last_pulse else 0.0
        self._last_pulse = pulse
        if timeout is not None and self._silent_seconds > (
            timeout if pulse else max(timeout, _START_SECONDS)
        ):
            self._process.send_signal(signal.SIGUSR2)
            time.sleep(3 * _POLL_SECONDS)
            raise WorkerError(
                f"{self.name} hangs: it has made no progress for {timeout:g} s. If the env is only slow, "
                f"raise worker_timeout.\n{self._read_crash_log()}"
            )

    def ask_to_close(self) -> None:
        self.connection.close()

    def close(self) -> None:
        self.ask_to_close()
        if self._kill.alive:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSE_SECONDS / 5 if self._is_busy else _CLOSE_SECONDS)
        self._kill()

    def _death(self) -> WorkerError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_SECONDS)
        code = self._process.returncode
        how = f"exited with code {code}"
        if code is not None and code < 0:
            how = f"was killed by {signal.Signals(-code).name}"
            how += ", as happens when memory runs out" if code == -signal.SIGKILL else ""
        return WorkerError(f"{self.name} died: it {how}.\n{self._read_crash_log()}".strip())

    def _read_crash_log(self) -> str:
        return os.pread(self._crash_log.fileno(), 2**16, 0).decode(errors="replace")


def receive(workers: Sequence[WorkerProcess], timeout: float | None) -> list[Any]:
    """Each worker's reply, or the first failure among them.

    Args:
        timeout: the seconds for which a worker may make no progress.
    """
    replies: dict[WorkerProcess, Any] = {}
    while pending := [worker for worker in workers if worker not in replies]:
        ready = wait([worker.connection for worker in pending], _POLL_SECONDS)
        for worker in pending:
            if worker.connection in ready:
                replies[worker] = worker.take_reply()
            elif not ready:
                # Polls are counted, not clock time, so that a suspended job does not wake to a timeout.
                worker.check_health(_POLL_SECONDS, timeout)
    return [replies[worker] for worker in workers]


def _kill(process: subprocess.Popen, files: list[Any], owner: int) -> None:
    if os.getpid() != owner:  # A forked copy of the learner is exiting.
        return
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    for file in files:
        file.close()
