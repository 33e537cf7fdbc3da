"""A sampler's collections as the batches of Lightning's epochs."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDict

from rl_lightning.core.contracts import Learner, Statistics
from rl_lightning.samplers.contract import Block, Sampler


def to_batch(block: Block) -> TensorDict:
    """A copy, since the sampler writes into the same arrays again."""
    leading = block["valid",].shape
    fields = {
        key: torch.from_numpy(array.copy()).expand(*leading, *array.shape[2:]) for key, array in block.items()
    }
    return TensorDict(fields, batch_size=leading)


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

    def __iter__(self) -> Iterator[TensorDict]:
        # As a generator it does nothing until the first fetch. Lightning calls `iter` more often than that.
        end = (self._learner.env_steps // self._steps_per_epoch + 1) * self._steps_per_epoch
        while self._learner.env_steps < end:
            yield self._collect()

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

    def _collect(self) -> TensorDict:
        started = time.perf_counter()
        self._sampler = self._sampler or self._start_sampler()
        self._sampler.set_weights(self._learner.acting_policy())
        block, statistics = self._sampler.collect()
        batch = to_batch(block)
        statistics.sampling_seconds = time.perf_counter() - started
        self._statistics.absorb(statistics)
        return batch
