"""Ends a run whose env hangs in the learner's own process: in the serial sampler, a probe or evaluation."""

import contextlib
import ctypes
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

from rl_lightning.core.log import logger
from rl_lightning.samplers import hangs
from rl_lightning.samplers.heartbeat import own_progress
from rl_lightning.samplers.process import WorkerError
from rl_lightning.samplers.reaper import Reaper, reaping_env_processes
from rl_lightning.samplers.reaper_main import kill_families


class EnvTimeoutError(WorkerError):
    """An env in the learner's process hung."""


class Watchdog:
    """Watches every call of an env that this thread makes until `close`.

    A thread looks at the stack now and then, so a step pays nothing, and time outside envs never counts. A
    call that hangs gets an `EnvTimeoutError`. If native code does not give way to that, the process ends.

    Args:
        timeout: the seconds that one call may take. None waits forever.
    """

    def __init__(self, timeout: float | None) -> None:
        self._thread = threading.get_ident()
        self._hung_call: FrameType | None = None
        self._message: str | None = None
        self._is_closed = threading.Event()
        self._resources = stack = contextlib.ExitStack()
        self.close = stack.close
        self._reaper: Reaper | None = None
        self._has_handler = os.name == "posix" and threading.current_thread() is threading.main_thread()
        if self._has_handler:
            former = signal.signal(signal.SIGURG, self._raise_in_hung_call)
            stack.callback(signal.signal, signal.SIGURG, former or signal.SIG_DFL)
        if os.name == "posix":
            self._reaper = stack.enter_context(contextlib.closing(Reaper(timeout)))
            stack.callback(self._kill_hung_processes, self._reaper)
        if timeout is not None:
            thread = threading.Thread(target=self._watch, args=[timeout], name="env watchdog", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._is_closed.set)

    def raise_if_hung(self) -> None:
        """An env may have caught the error, and gone on with whatever it had."""
        if self._message is not None:
            raise EnvTimeoutError(self._message)

    def _watch(self, timeout: float) -> None:
        poll, seen, silent, overdue = hangs.poll_seconds(timeout), None, 0.0, 0.0
        while not self._is_closed.wait(poll):
            if self._reaper is not None:
                self._reaper.beat()
            frames = _env_call(sys._current_frames().get(self._thread))
            # Each call has a frame of its own. Native envs have none, and show progress by the heartbeat.
            if not frames or seen != (frames[0], own_progress()):
                seen, silent, overdue = (frames[0], own_progress()) if frames else None, 0.0, 0.0
                continue
            # After one hang, the calls that remain are those that close envs.
            allowed = timeout if self._message is None else min(timeout, hangs.GRACE_SECONDS)
            limit = hangs.patience(" ".join(each.f_code.co_filename for each in frames), allowed)
            if limit == math.inf:
                continue
            silent += poll  # Polls are counted, so that a suspended job does not wake to a timeout.
            if silent > limit:
                if not overdue:
                    self._interrupt(frames, timeout)
                overdue += poll
                if overdue > hangs.GRACE_SECONDS:
                    with contextlib.suppress(OSError):
                        hangs.announce_end(str(self._message))
                    os._exit(1)

    def _interrupt(self, frames: list[FrameType], timeout: float) -> None:
        stack = "".join(traceback.format_stack(frames[-1], len(frames) + 1)).rstrip()
        self._message = message = self._message or hangs.describe_hang(timeout, stack)
        if self._has_handler:
            self._hung_call = frames[0]
            signal.siginterrupt(signal.SIGURG, True)  # Or a read that blocks would only start again.
            signal.pthread_kill(self._thread, signal.SIGURG)
            return

        class EnvTimeout(EnvTimeoutError):  # Another thread can be sent only a class.
            def __init__(self, *_: object) -> None:
                super().__init__(message)

        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(EnvTimeout))

    def _raise_in_hung_call(self, number: int, frame: FrameType | None) -> None:
        call, self._hung_call = self._hung_call, None
        if call in _env_call(frame):
            self.raise_if_hung()

    def _kill_hung_processes(self, reaper: Reaper) -> None:
        if self._message is not None:
            kill_families(reaper.adopted)


@contextlib.contextmanager
def abandoning_hung_envs() -> Iterator[None]:
    """For closing envs. One that hangs there is left behind, as a worker is, so that the rest get closed."""
    try:
        with reaping_env_processes():  # Lightning's teardown has taken the reaper's signal by now.
            yield
    except EnvTimeoutError:
        logger.warning("An env did not close in time (worker_timeout), and is left as it is.")


def _env_call(frame: FrameType | None) -> list[FrameType]:
    """The frames of the env's call that is under way, outermost first."""
    frames = [] if frame is None else [each for each, _ in traceback.walk_stack(frame)][::-1]
    are_ours = [hangs.ENV_CALLERS in each.f_code.co_filename for each in frames]
    if True not in are_ours:
        return []
    entry = are_ours.index(True)
    return frames[are_ours.index(False, entry) :] if False in are_ours[entry:] else frames[-1:]
