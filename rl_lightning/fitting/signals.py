"""Saves and stops when a scheduler asks. Left to Lightning, SIGTERM saves nothing, and can hang ranks."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import ExitStack
from typing import Any

from rl_lightning.core.notices import logger
from rl_lightning.fitting.flags import callbacks_of
from rl_lightning.fitting.lightning import pl

_SET_PARENT_DEATH_SIGNAL = 1  # Of Linux's `prctl`.


class StopSignals(pl.Callback):
    """The handlers only take note. All ranks act together at the end of the training step.

    Callbacks that have an `on_stop_signal` are then called, and next the handler that was displaced: the
    user's own, or the one by which Lightning requeues a SLURM job. The process exits with status 0, as it
    does under Lightning, so that a script does not go on as if the run were complete.
    """

    def __init__(self) -> None:
        self._installed = ExitStack()
        self._displaced: dict[int, Any] = {}
        self._received: set[int] = set()

    def on_fit_start(self, trainer: pl.Trainer, module: Any) -> None:
        self._displaced = {signal.SIGTERM: signal.getsignal(signal.SIGTERM)}  # Lightning is about to wrap it.

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        if hasattr(signal, "SIGUSR1"):
            environment = trainer._accelerator_connector.cluster_environment
            warning = getattr(environment, "requeue_signal", None) or signal.SIGUSR1
            handler = signal.getsignal(warning)
            if "SLURM_JOB_ID" in os.environ or handler == signal.SIG_DFL:  # Else it has another use.
                self._displaced.setdefault(warning, handler)
        if threading.current_thread() is threading.main_thread():
            for number in self._displaced:
                former = signal.signal(number, lambda number, _: self._received.add(number))
                self._installed.callback(signal.signal, number, former or signal.SIG_DFL)
        if trainer.received_sigterm:  # It came just before this. Lightning would stop with nothing saved.
            trainer._signal_connector.received_sigterm = False
            self._received.add(signal.SIGTERM)
        if sys.platform == "linux" and _is_spawned(trainer):
            # A signal to the whole group kills their parent, whose death would interrupt them as Ctrl-C does.
            ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        if not trainer.should_stop and (numbers := self._agree(module)):
            self._save(trainer, module, numbers[0])
            self._leave(trainer, module, numbers)

    def on_train_end(self, trainer: pl.Trainer, module: Any) -> None:
        """The run was ending anyway, so it has been evaluated and saved, and needs no requeueing."""
        if signal.SIGTERM in self._agree(module):
            self._leave(trainer, module, [signal.SIGTERM])

    def teardown(self, *_: Any, **__: Any) -> None:
        self._installed.close()
        self._displaced, self._received = {}, set()

    on_exception = teardown

    def _agree(self, module: Any) -> list[int]:
        """The signals that any rank has received."""
        own = set(self._received)
        if not module.sum_over_ranks(len(own))[0]:
            return []
        self._received -= own
        return sorted(set().union(*module.ranks.gather(own)))

    def _save(self, trainer: pl.Trainer, module: Any, number: int) -> None:
        for callback in callbacks_of(trainer):
            if hasattr(callback, "on_stop_signal"):
                callback.on_stop_signal(trainer, module)
        paths = [path for each in callbacks_of(trainer) if (path := getattr(each, "last_path", None))]
        if not paths and (folder := getattr(trainer.checkpoint_callback, "dirpath", None)):
            paths = [os.path.join(folder, "last.ckpt")]
            trainer.save_checkpoint(paths[0], weights_only=False)
        if trainer.is_global_zero:
            saved = f"Resume from {paths[0]}" if paths else "Nothing is saved without a Snapshot"
            logger.warning(
                f"Stopped by {signal.Signals(number).name} at env step {module.env_steps:,}. {saved}."
            )

    def _leave(self, trainer: pl.Trainer, module: Any, numbers: list[int]) -> None:
        for number in numbers:
            if callable(handler := self._displaced.get(number)):
                handler(number, None)
        parent = multiprocessing.parent_process()
        if not module.sum_over_ranks(bool(parent and _is_spawned(trainer) and parent.pid == os.getppid()))[0]:
            raise SystemExit(0)
        trainer.should_stop = True  # A parent that lives would wait forever for the ranks' results.
        trainer.fit_loop.min_epochs = 0


def _is_spawned(trainer: pl.Trainer) -> bool:
    return "MultiProcessing" in type(trainer.strategy.launcher).__name__
