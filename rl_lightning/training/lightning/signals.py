"""Saves and stops on Ctrl-C or a scheduler's signal. Lightning would save nothing, and can hang ranks."""

import ctypes
import multiprocessing
import os
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from rl_lightning.core.files import first_unused
from rl_lightning.core.log import logger
from rl_lightning.core.signals import handle_signals
from rl_lightning.training.algorithm import Algorithm
from rl_lightning.training.lightning_package import Trainer, pl

_SET_PARENT_DEATH_SIGNAL = 1  # Of Linux's `prctl`.
_ECHO_SECONDS = 0.1  # `timeout` and launchers pass on a signal that the whole group gets as well.
_WAIT_NOTICE = b"\nStopping after this training step. Press Ctrl-C again to stop at once, without saving.\n"


class StopSignals(pl.Callback):
    """The handlers only take note. All ranks act together at the end of the training step.

    Callbacks that have an `on_stop_signal` are then called, and next the handler that was displaced: the
    user's own, or the one by which Lightning requeues a SLURM job. The process exits with status 0, as it
    does under Lightning, so that a script does not go on as if the run were complete. Ctrl-C ends in
    a `KeyboardInterrupt` instead. A second signal does not wait for any of this.
    """

    def __init__(self) -> None:
        self._installed = ExitStack()
        self._displaced: dict[int, Any] = {}
        self._received: set[int] = set()
        self._first_at: float | None = None

    def on_fit_start(self, trainer: Trainer, module: Algorithm) -> None:
        self._displaced = {signal.SIGTERM: signal.getsignal(signal.SIGTERM)}  # Lightning is about to wrap it.

    def on_train_start(self, trainer: Trainer, module: Algorithm) -> None:
        if hasattr(signal, "SIGUSR1"):
            environment = trainer._accelerator_connector.cluster_environment
            warning = getattr(environment, "requeue_signal", None) or signal.SIGUSR1
            handler = signal.getsignal(warning)
            if "SLURM_JOB_ID" in os.environ or handler == signal.SIG_DFL:  # Else it has another use.
                self._displaced.setdefault(warning, handler)
        # Any other handler means that it is ignored, or the user's.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._displaced[signal.SIGINT] = signal.default_int_handler
        self._announcer = os.getpid() if trainer.is_global_zero else None  # Forks inherit the handlers.
        handle_signals(self._displaced, self._note, self._installed)
        if trainer.received_sigterm:  # It came just before this. Lightning would stop with nothing saved.
            trainer._signal_connector.received_sigterm = False
            self._received.add(signal.SIGTERM)
        if sys.platform == "linux" and _is_spawned(trainer):
            # A signal to the whole group kills their parent, whose death would interrupt them as Ctrl-C does.
            # It gets a signal of its own, so as not to count as a second one.
            handle_signals([signal.SIGRTMIN], lambda *_: self._received.add(signal.SIGTERM), self._installed)
            ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGRTMIN)

    def on_train_batch_end(self, trainer: Trainer, module: Algorithm, *_: Any) -> None:
        if not trainer.should_stop and (numbers := self._agree(module)):
            self._save(trainer, module, numbers[0])
            self._leave(trainer, module, numbers)

    def on_train_end(self, trainer: Trainer, module: Algorithm) -> None:
        """The run was ending anyway, so it has been evaluated and saved, and needs no requeueing."""
        if numbers := [each for each in self._agree(module) if each in (signal.SIGINT, signal.SIGTERM)]:
            self._leave(trainer, module, numbers)

    def teardown(self, *_: Any, **__: Any) -> None:
        self._installed.close()
        self._displaced, self._received, self._first_at = {}, set(), None

    on_exception = teardown

    def _note(self, number: int, _: object) -> None:
        if self._first_at is None:
            self._first_at = time.monotonic()
            if number == signal.SIGINT and os.getpid() == self._announcer:
                with suppress(OSError):  # Not `sys.stderr`, which this may have interrupted.
                    os.write(2, _WAIT_NOTICE)
        elif time.monotonic() - self._first_at > _ECHO_SECONDS:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        self._received.add(number)

    def _agree(self, module: Algorithm) -> list[int]:
        """The signals that any rank has received."""
        own = set(self._received)
        if not module.sum_over_ranks(len(own))[0]:
            return []
        self._received -= own
        return sorted(set().union(*module.ranks.gather(own)))

    def _save(self, trainer: Trainer, module: Algorithm, number: int) -> None:
        for callback in trainer.callbacks:
            if hasattr(callback, "on_stop_signal"):
                callback.on_stop_signal(trainer, module)
        paths = [path for each in trainer.callbacks if (path := getattr(each, "last_path", None))]
        if not paths and (folder := getattr(trainer.checkpoint_callback, "dirpath", None)):
            paths = [trainer.strategy.broadcast(_own_last_path(trainer, folder))]
            trainer.save_checkpoint(paths[0], weights_only=False)
        if trainer.is_global_zero:
            saved = f"Resume from {paths[0]}" if paths else "Nothing is saved without a Snapshot"
            logger.warning(
                f"Stopped by {signal.Signals(number).name} at env step {module.env_steps:,}. {saved}."
            )

    def _leave(self, trainer: Trainer, module: Algorithm, numbers: list[int]) -> None:
        for number in numbers:
            if callable(handler := self._displaced.get(number)):
                handler(number, None)
        if signal.SIGINT in numbers:  # Another rank got it.
            raise KeyboardInterrupt
        parent = multiprocessing.parent_process()
        if not module.sum_over_ranks(bool(parent and _is_spawned(trainer) and parent.pid == os.getppid()))[0]:
            raise SystemExit(0)
        trainer.should_stop = True  # A parent that lives would wait forever for the ranks' results.
        trainer.fit_loop.min_epochs = 0


def _own_last_path(trainer: Trainer, folder: str) -> str:
    """In `ModelCheckpoint`'s folder, which other runs may share. It numbers its own files in the same way."""
    path = os.path.join(folder, "last.ckpt")
    if os.path.exists(path) and Path(path).resolve() != Path(trainer.ckpt_path or "").resolve():
        return str(first_unused(lambda number: Path(folder, f"last-v{number}.ckpt")))
    return path


def _is_spawned(trainer: Trainer) -> bool:
    return "MultiProcessing" in type(trainer.strategy.launcher).__name__
