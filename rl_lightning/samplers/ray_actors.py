"""Workers on a Ray cluster. Each actor only relays to an ordinary worker process beside it.

So a hung or crashed env is found and reported as it is on one machine, and the actor needs no torch.
"""

import contextlib
import sys
from collections import deque
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from rl_lightning.samplers.process import (
    START_SECONDS,
    WorkerError,
    WorkerLostError,
    WorkerProcess,
    pickle_for_workers,
)

_POLL_SECONDS = 1.0
_CLOSE_SECONDS = 6.0


class _Relay:
    def __init__(self, name: str, timeout: float | None, paths: list[str]) -> None:
        sys.path += [path for path in paths if path not in sys.path]
        self._timeout = timeout
        self._worker = WorkerProcess(name)

    def confirm(self) -> None:
        pass

    def relay(self, message: bytes) -> tuple[WorkerError | None, Any]:
        self._worker.send_pickled(message)
        try:
            return None, self._worker.first_ready([self._worker], self._timeout).take_reply()
        except WorkerError as error:
            return error, None

    def close(self) -> None:
        self._worker.close()


class RayWorker:
    """The learner's side of an actor, which takes one of the cluster's CPUs."""

    def __init__(self, ray: ModuleType, name: str, timeout: float | None) -> None:
        self._ray = ray
        self._name = name
        self._actor = ray.remote(num_cpus=1)(_Relay).remote(name, timeout, list(map(str, sys.path)))
        self._placed = self._actor.confirm.remote()
        self._replies: deque[Any] = deque()
        self._closed: Any = None
        self._failure: WorkerError | None = None

    def send(self, method: str, *args: Any) -> None:
        self._replies.append(self._actor.relay.remote(pickle_for_workers((method, args))))

    @staticmethod
    def first_ready(workers: Sequence["RayWorker"], timeout: float | None) -> "RayWorker":
        ray, by_reply, waited = workers[0]._ray, {worker._replies[0]: worker for worker in workers}, 0.0
        while not (ready := ray.wait(list(by_reply), timeout=_POLL_SECONDS)[0]):
            waited += _POLL_SECONDS
            if timeout is not None and waited > max(timeout, START_SECONDS):
                for worker in workers:
                    if not ray.wait([worker._placed], timeout=0)[0]:
                        worker._failure = WorkerError(
                            f"{worker._name} has waited {waited:g} s for a free CPU, of the Ray cluster's "
                            f"{ray.cluster_resources().get('CPU', 0):g}. Lower num_workers, or if the "
                            "cluster is growing, raise worker_timeout."
                        )
                        return worker
        return by_reply[ready[0]]

    def take_reply(self) -> Any:
        if self._failure:
            raise self._failure
        try:
            self._failure, result = self._ray.get(self._replies.popleft())
        except self._ray.exceptions.RayError as error:
            self._failure = WorkerLostError(f"{self._name} was lost: {error}")
        if self._failure:
            raise self._failure
        return result

    def ask_to_close(self) -> None:
        if self._closed is None and self._ray.is_initialized():
            self._closed = self._actor.close.remote()

    def close(self) -> None:
        self.ask_to_close()
        if self._ray.is_initialized():  # Or the next call would start a new Ray.
            with contextlib.suppress(self._ray.exceptions.RayError):
                self._ray.get(self._closed, timeout=1 if self._replies else _CLOSE_SECONDS)
            self._ray.kill(self._actor)
