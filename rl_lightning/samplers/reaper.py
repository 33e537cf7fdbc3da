"""A small process beside the learner, which sees to it that the processes of envs do not outlive a run."""

import atexit
import contextlib
import faulthandler
import json
import os
import signal
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator
from typing import BinaryIO

import psutil

from rl_lightning.core.shared_memory import anonymous_file
from rl_lightning.samplers.reaper_main import kill_families

# A scheduler signals every process of a job, and the reaper must outlast the learner.
_BOOTSTRAP = (
    "import signal as s; [s.signal(n, s.SIG_IGN) for n in (s.SIGINT, s.SIGTERM, s.SIGUSR1, s.SIGUSR2)];"
    "import json, sys; sys.path[:], arguments = json.loads(sys.argv[1]);"
    "from rl_lightning.samplers.reaper_main import main; main(*arguments)"
)

_on_duty: list["Reaper"] = []


class Reaper:
    """If this process dies before `close`, the reaper kills the processes that were started meanwhile.

    It starts when this thread first makes an env, which a run with workers may never do.

    Args:
        timeout: it kills this process too, if an env keeps that from calling `beat` for so long.
    """

    def __init__(self, timeout: float | None) -> None:
        self.adopted: list[psutil.Process] = []
        self.thread = threading.get_ident()
        self._timeout = timeout
        self._line: BinaryIO | None = None
        self._resources = contextlib.ExitStack()
        self.close = self._resources.close
        _on_duty.append(self)
        self._resources.callback(_on_duty.remove, self)

    def start(self) -> None:
        if self._line is None:
            self._launch()
        # It needs no lock of Python's. A run inside this one may have taken the signal meanwhile.
        faulthandler.unregister(signal.SIGURG)
        faulthandler.register(signal.SIGURG, self._stacks, chain=True)

    def beat(self, process_id: int | str = "") -> None:
        if self._line is not None:
            with contextlib.suppress(OSError):
                self._line.write(f"{process_id}\n".encode())

    def leave_to_parent(self) -> None:
        """In a fork. That starts no program, so its environment does not show the marker."""
        self.beat(os.getpid())
        self._resources.pop_all()
        if self._line is not None:
            self._line.close()
            self._line = None
            faulthandler.unregister(signal.SIGURG)

    def _launch(self) -> None:
        stack, marker = self._resources, f"RL_LIGHTNING_RUN_{uuid.uuid4().hex}"
        self._stacks = stack.enter_context(anonymous_file())
        stack.callback(faulthandler.unregister, signal.SIGURG)
        arguments = [os.getpid(), self.thread, self._stacks.fileno(), marker, self._timeout]
        theirs, ours = os.pipe()
        os.set_blocking(ours, False)
        self._line = stack.enter_context(os.fdopen(ours, "wb", buffering=0))
        with os.fdopen(theirs, "rb") as line:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-c", _BOOTSTRAP, json.dumps([list(map(str, sys.path)), arguments])],
                stdin=line,
                stdout=subprocess.DEVNULL,
                pass_fds=[self._stacks.fileno()],
                start_new_session=True,
            )
        stack.callback(self._process.wait)
        stack.callback(self._process.kill)
        os.environ[marker] = "1"
        stack.callback(os.environ.pop, marker, None)


@contextlib.contextmanager
def reaping_env_processes() -> Iterator[None]:
    """For a block that makes envs. What it starts and no env closes is killed when this program exits.

    That is not done at the end of the run, since later envs may share it, as they do a display server.
    """
    reapers = [each for each in _on_duty if each.thread == threading.get_ident()][-1:]
    for reaper in reapers:
        reaper.start()
    own = psutil.Process()
    earlier = set(own.children())
    try:
        yield
    finally:
        if started := [each for each in own.children() if each not in earlier]:
            atexit.register(lambda: kill_families(started if os.getpid() == own.pid else []))
            for reaper in reapers:
                reaper.adopted += started
                for each in started:
                    reaper.beat(each.pid)


def _report_fork() -> None:
    while _on_duty:
        _on_duty.pop().leave_to_parent()


@atexit.register
def _close_all() -> None:
    """A run that was never closed must not take with it what the program has started since."""
    for reaper in list(_on_duty):
        reaper.close()


if os.name == "posix":
    os.register_at_fork(after_in_child=_report_fork)
