"""A worker process, from the learner's side: starting it, waiting for it, and making sure that it ends."""

import contextlib
import json
import os
import pickle
import select
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Pipe
from typing import Any, TypeVar

import cloudpickle
import psutil

from rl_lightning.core.shared_memory import anonymous_file
from rl_lightning.samplers.hangs import START_SECONDS
from rl_lightning.samplers.heartbeat import map_heartbeat, show_progress

Cpus = Sequence[int] | None
"""Those that a process is pinned to. None leaves it unpinned."""
Found = TypeVar("Found")

# A fresh interpreter: a fork is unsafe after threads or CUDA, and `spawn` would run the user's script again.
_BOOTSTRAP = (
    "import gc, json, sys; sys.path[:] = json.loads(sys.argv.pop()); gc.disable();"  # Until `main` has torch.
    "from rl_lightning.samplers.worker_main import main; main()"
)
_THREAD_LIMITS = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "NUMBA")
_POLL_SECONDS = 0.1
_CLOSE_SECONDS = 5.0


class WorkerError(RuntimeError):
    """A worker raised an error, died or hung."""


class WorkerLostError(WorkerError):
    """A worker died."""


class UnpicklableError(TypeError):
    pass


class WorkerProcess:
    """Runs the methods of one object in another process.

    Args:
        shared: file descriptors for the worker to inherit, under the same numbers.
    """

    def __init__(self, name: str, cpus: Cpus = None, shared: Sequence[int] = ()) -> None:
        self.name = name
        self.connection, theirs = Pipe()
        self._crash_log = anonymous_file()
        lifeline, own_lifeline = os.pipe()
        with theirs, anonymous_file() as heartbeat, os.fdopen(lifeline, "rb"):
            self._heartbeat = map_heartbeat(heartbeat.fileno())
            own = [theirs.fileno(), lifeline, heartbeat.fileno(), self._crash_log.fileno()]
            limits = {f"{library}_NUM_THREADS": "1" for library in _THREAD_LIMITS}
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *map(str, own), json.dumps(list(map(str, sys.path)))],
                pass_fds=[*own, *shared],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **limits, "VECLIB_MAXIMUM_THREADS": "1"},
                start_new_session=True,  # Out of reach of Ctrl-C, and one group with its env's children.
            )
        self._unanswered = 0
        self._failure: WorkerError | None = None
        self._last_heartbeat, self._silent_seconds = 0, 0.0
        files = [self.connection, self._crash_log, os.fdopen(own_lifeline, "wb")]
        self._kill = weakref.finalize(self, _kill, self._process, files, os.getpid())
        self.pin(cpus)

    @property
    def progress(self) -> int:
        """How often the worker has shown progress since the last `send`."""
        return int(self._heartbeat[0]) - self._heartbeat_at_send

    def pin(self, cpus: Cpus) -> None:
        self.cpus = cpus
        if cpus is not None:
            with contextlib.suppress(psutil.Error, OSError):
                psutil.Process(self._process.pid).cpu_affinity(list(cpus))

    def send(self, method: str, *args: Any) -> None:
        """Call a method, whose result `take_reply` gives. "create" makes the object by `args[0](*rest)`."""
        self.send_pickled(pickle_message((method, args)))

    def send_pickled(self, message: bytes) -> None:
        self._unanswered += 1
        self._heartbeat_at_send = int(self._heartbeat[0])
        with contextlib.suppress(ConnectionError):  # `take_reply` says how it died.
            self.connection.send_bytes(message)

    def call(self, timeout: float | None, method: str, *args: Any) -> Any:
        self.send(method, *args)
        return self.first_ready([self], timeout).take_reply()

    @staticmethod
    def first_ready(workers: Sequence["WorkerProcess"], timeout: float | None) -> "WorkerProcess":
        """
        Args:
            timeout: the seconds for which a worker may make no progress.
        """
        poller, by_descriptor = select.poll(), {worker.connection.fileno(): worker for worker in workers}
        for descriptor in by_descriptor:
            poller.register(descriptor, select.POLLIN)
        while not (ready := poller.poll(1000 * _POLL_SECONDS)):
            show_progress()  # Whoever waits for this process should leave these deadlines to it.
            for worker in workers:
                # Polls are counted, not clock time, so that a suspended job does not wake to a timeout.
                worker._check_health(_POLL_SECONDS, timeout)
                if worker._failure:
                    return worker
        return by_descriptor[ready[0][0]]

    def take_reply(self) -> Any:
        if self._failure:
            raise self._failure
        try:
            failure, result = pickle.loads(self.connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise self._death() from None
        self._unanswered -= 1
        self._silent_seconds = 0.0
        if failure:
            raise WorkerError(f"{self.name} failed: {failure}")
        return result

    def _check_health(self, waited: float, timeout: float | None) -> None:
        if self._process.poll() is not None and not self.connection.poll():
            self._failure = self._death()
            return
        heartbeat = int(self._heartbeat[0])
        self._silent_seconds = self._silent_seconds + waited if heartbeat == self._last_heartbeat else 0.0
        self._last_heartbeat = heartbeat
        if timeout is not None and self._silent_seconds > (
            timeout if heartbeat else max(timeout, START_SECONDS)
        ):
            self._process.send_signal(signal.SIGUSR2)
            time.sleep(3 * _POLL_SECONDS)
            self._failure = WorkerError(
                f"{self.name} hangs: it has made no progress for {timeout:g} s. If the env is only slow, "
                f"raise worker_timeout.\n{self._read_crash_log()}"
            )

    def ask_to_close(self) -> None:
        self.connection.close()

    def close(self) -> None:
        self.ask_to_close()
        if self._kill.alive:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSE_SECONDS / 5 if self._unanswered else _CLOSE_SECONDS)
        self._kill()

    def _death(self) -> WorkerError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_SECONDS)
        code = self._process.returncode
        how = f"exited with code {code}"
        if code is not None and code < 0:
            how = f"was killed by {signal.Signals(-code).name}"
            how += ", as happens when memory runs out" if code == -signal.SIGKILL else ""
        return WorkerLostError(f"{self.name} died: it {how}.\n{self._read_crash_log()}".strip())

    def _read_crash_log(self) -> str:
        return os.pread(self._crash_log.fileno(), 2**16, 0).decode(errors="replace")


def pickle_message(message: tuple[Any, Any]) -> bytes:
    """The plain pickler is several times quicker, which shows where workers meet at every step."""
    body = message[1]
    is_bare = body is None or (type(body) is tuple and all(part is None for part in body))
    return (pickle.dumps if is_bare else cloudpickle.dumps)(message)


def pickle_for_workers(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise UnpicklableError(
            f"The env cannot be sent to a worker ({error}). Open files, locks and "
            "connections inside the factory, or use sampler='serial'."
        ) from error


def probe_in_worker(probe: Callable[[], Found], timeout: float | None) -> Found:
    """Look at an env from a safe distance: it may exit, crash or hang."""
    pickle_for_workers(probe)
    with contextlib.closing(WorkerProcess("Worker 0, making the first env,")) as worker:
        worker.call(timeout, "create", lambda: probe)
        return worker.call(timeout, "__call__")


def _kill(process: subprocess.Popen, files: list[Any], owner: int) -> None:
    if os.getpid() != owner:  # A forked copy of the learner is exiting.
        return
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    for file in files:
        file.close()
