"""The workers of one sampler: starting them, waiting for them, and replacing those that fail."""

import dataclasses
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rl_lightning.core.log import logger
from rl_lightning.core.seeding import Stream, derive_seed
from rl_lightning.samplers.base import SamplerConfig
from rl_lightning.samplers.process import WorkerError, WorkerLostError


class Worker(Protocol):
    """Runs the methods of one object elsewhere, in the order in which they were sent."""

    def send(self, method: str, *args: Any) -> None: ...

    def take_reply(self) -> Any: ...

    def ask_to_close(self) -> None: ...

    def close(self) -> None: ...

    @staticmethod
    def first_ready(workers: Sequence[Any], timeout: float | None) -> Any:
        """Wait until one has a reply or a failure for `take_reply`."""


@dataclass
class FaultTolerance:
    """What a sampler puts up with.

    Args:
        timeout: the seconds for which a worker may make no progress.
        restarts: the most workers that are replaced, in all.
        only_lost: replace only those that die, and not those that raise or hang.
    """

    timeout: float | None = 60
    restarts: int = 0
    only_lost: bool = False
    used: int = 0

    def forgive(self, error: WorkerError) -> None:
        if not self.restarts or (self.only_lost and not isinstance(error, WorkerLostError)):
            raise error
        if self.used == self.restarts:
            raise WorkerError(
                f"{error}\n\nWorkers have been restarted {self.used} times, which is the limit. Mend the "
                "cause, or raise worker_restarts."
            ) from None
        self.used += 1
        logger.getChild("restarts").warning(
            f"{error}\nIts episodes are cut, and it starts again ({self.used} of {self.restarts})."
        )


@dataclass(eq=False)
class WorkerPool:
    """
    Args:
        launch_one: starts the worker of an index, and does not wait for it.
        creation: gives the function and the arguments that make the object of a worker, for an index and a
            config. A replacement gets one with another seed, so that it does not repeat the first episodes.
    """

    config: SamplerConfig
    tolerance: FaultTolerance
    launch_one: Callable[[int], Worker]
    creation: Callable[[int, SamplerConfig], tuple[Any, ...]]

    def __post_init__(self) -> None:
        self.workers: list[Any] = []
        self._unanswered: list[deque[tuple[Any, ...]]] = []

    def launch(self, size: int) -> None:
        for index in range(size):
            self.workers.append(self.launch_one(index))
            self._unanswered.append(deque())

    def create(self) -> None:
        """A failure here is not forgiven: it would only happen again."""
        for index, worker in enumerate(self.workers):
            worker.send("create", *self.creation(index, self.config))
        pending = list(self.workers)
        while pending:
            pending.remove(worker := self._first_ready(pending))
            worker.take_reply()

    def send(self, index: int, method: str, *args: Any) -> None:
        self._unanswered[index].append((method, *args))
        self.workers[index].send(method, *args)

    def send_all(self, method: str, *args: Any) -> None:
        for index in range(len(self.workers)):
            self.send(index, method, *args)

    def receive(self, catch_up: Callable[[int], list[tuple[Any, ...]]]) -> list[Any]:
        """Each worker's reply to the oldest message that it has not answered.

        Args:
            catch_up: gives the messages that a replacement of an index gets before those it still owes.
        """
        replies: list[Any] = [None] * len(self.workers)
        pending = dict(zip(self.workers, range(len(replies)), strict=True))
        while pending:
            index = pending.pop(worker := self._first_ready(list(pending)))
            try:
                replies[index] = worker.take_reply()
                self._unanswered[index].popleft()
            except WorkerError as error:
                pending[self._replace(index, error, catch_up(index))] = index
        return replies

    def close(self) -> None:
        workers, self.workers = self.workers, []
        for worker in workers:
            worker.ask_to_close()  # All at once, so that they wind down side by side.
        for worker in workers:
            worker.close()

    def _first_ready(self, workers: Sequence[Worker]) -> Any:
        return workers[0].first_ready(workers, self.tolerance.timeout)

    def _replace(self, index: int, error: WorkerError, catch_up: list[tuple[Any, ...]]) -> Worker:
        while True:
            self.tolerance.forgive(error)
            self.workers[index].close()
            self.workers[index] = worker = self.launch_one(index)
            seed = derive_seed(self.config.seed, Stream.RESTART, self.tolerance.used)
            creation = self.creation(index, dataclasses.replace(self.config, seed=seed))
            try:
                for message in [("create", *creation), *catch_up]:
                    worker.send(*message)
                    self._first_ready([worker]).take_reply()
            except WorkerError as another:
                error = another
            else:
                for message in self._unanswered[index]:
                    worker.send(*message)
                return worker
