"""Keeps the slots busy until the runs are done or a signal comes."""

import contextlib
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from rl_lightning.core.signals import handle_signals
from rl_lightning.experiments.sweeps import attempts
from rl_lightning.experiments.sweeps.progress import Progress
from rl_lightning.experiments.sweeps.variants import Trial

_POLL_SECONDS = 0.1
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Running(Protocol):
    cause: str | None

    def poll(self) -> int | None: ...

    def stop(self) -> None: ...

    def kill(self) -> int: ...


Starter = Callable[[Trial], Running]
"""Of one slot."""


class Schedule:
    def __init__(self, trials: Sequence[Trial], starters: Sequence[Starter], progress: Progress) -> None:
        self._waiting = deque(trials)
        self._starters = starters
        self._progress = progress
        self._running: dict[int, tuple[Trial, Running]] = {}
        self._is_stopping = False
        self.signals: list[int] = []
        self.unfinished: list[tuple[Trial, dict[str, Any]]] = []

    def run(self) -> None:
        """One signal has the runs save and stop. A second one kills them."""
        with contextlib.ExitStack() as stack:
            handle_signals(_STOP_SIGNALS, lambda number, _: self.signals.append(number), stack)
            stack.callback(self._wind_down)
            while not self.signals and (self._waiting or self._running):
                for slot, start in enumerate(self._starters):
                    if slot not in self._running and self._waiting:
                        trial = self._waiting.popleft()
                        self._running[slot] = trial, start(trial)
                self._attend()

    def _attend(self) -> None:
        time.sleep(_POLL_SECONDS)
        for slot, (trial, process) in list(self._running.items()):
            exit_status = process.kill() if len(self.signals) > 1 else process.poll()
            if exit_status is not None:
                del self._running[slot]
                status = attempts.conclude(
                    trial, exit_status, bool(self.signals) or self._is_stopping, process.cause
                )
                self._progress.ended(trial, status)
                if status["state"] != "finished":
                    self.unfinished.append((trial, status))
        self._progress.show([trial for _, (trial, _) in sorted(self._running.items())])

    def _wind_down(self) -> None:
        """After an error of the sweep's own, too."""
        self._is_stopping = True
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: [process.kill() for _, process in self._running.values()])
            for _, process in self._running.values():
                process.stop()
            if self._running:
                self._progress.say("Stopping: the runs are saving. Interrupt again to kill them.")
            while self._running:
                self._attend()
