"""A sampler's collections as the batches of Lightning's epochs."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from rl_lightning.core.arrays import Arrays
from rl_lightning.core.contracts import Learner, Statistics
from rl_lightning.fitting.batches import to_batch
from rl_lightning.samplers.contract import Sampler


class Rollouts:
    """Each pass collects until the learner reaches the next multiple of `steps_per_epoch`.

    Args:
        start_sampler: called at the first fetch, when a checkpoint's weights and counters are in place.
        most_batches: an upper bound on the length of a pass.
    """

    def __init__(
        self, learner: Learner, start_sampler: Callable[[], Sampler], steps_per_epoch: int, most_batches: int
    ) -> None:
        self._learner = learner
        self._start_sampler = start_sampler
        self._steps_per_epoch = steps_per_epoch
        self._most_batches = most_batches
        self._sampler: Sampler | None = None
        self._statistics = Statistics()

    def __len__(self) -> int:
        # With no length, Lightning would fetch ahead, and every rollout would be one update stale.
        return self._most_batches

    def __iter__(self) -> Iterator[Any]:
        # As a generator it does nothing until the first fetch. Lightning calls `iter` more often than that.
        end = (self._learner.env_steps // self._steps_per_epoch + 1) * self._steps_per_epoch
        while self._learner.env_steps < end:
            yield self._next_batch(end)

    def take_statistics(self) -> Statistics:
        statistics, self._statistics = self._statistics, Statistics()
        return statistics

    def close(self) -> None:
        sampler, self._sampler = self._sampler, None
        if sampler is not None:
            sampler.close()

    # The position follows from the learner's steps. Without these two, Lightning warns on resuming.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def _next_batch(self, epoch_end: int) -> Any:
        return to_batch(self.collect())

    def collect(self, is_same_policy: bool = False) -> Arrays:
        started = time.perf_counter()
        self._sampler = self._sampler or self._start_sampler()
        self._sampler.set_weights(None if is_same_policy else self._learner.acting_policy())
        block, statistics = self._sampler.collect()
        statistics.sampling_seconds = time.perf_counter() - started
        self._statistics.absorb(statistics)
        return block
