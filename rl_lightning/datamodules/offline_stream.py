"""Stored episodes going through replay, and minibatches coming out."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from rl_lightning.core.arrays import Arrays
from rl_lightning.core.contracts import Learner, ReplayNeeds, RunPlan
from rl_lightning.core.seeding import Stream, derive_seed
from rl_lightning.data.datasets.combined import CombinedDataset
from rl_lightning.data.replay.buffer import Replay
from rl_lightning.datamodules.replay_plan import ReplayPlan
from rl_lightning.datamodules.rollout_stream import StatelessLoader
from rl_lightning.datamodules.stored_blocks import in_lockstep, with_blanks

_UPDATES_PER_STEP = 64  # Which hides the Trainer's cost.


def updates_per_training_step(steps_per_epoch: int) -> list[int]:
    count = math.ceil(steps_per_epoch / _UPDATES_PER_STEP)
    return [len(range(index, steps_per_epoch, count)) for index in range(count)]


class OfflineStream(StatelessLoader):
    """Lightning's loader, and also each of its batches, which is a `ReplayFeed`.

    Episodes that fit in replay are read once. Otherwise replay is a window on endless shuffled passes, and
    moves on by a step for every `replay_ratio` samples.

    Args:
        episodes: this rank's.
    """

    ratio = None

    def __init__(
        self,
        learner: Learner,
        plan: RunPlan,
        replay_plan: ReplayPlan,
        dataset: CombinedDataset,
        episodes: np.ndarray,
        rank: int,
    ) -> None:
        self._learner, self._plan, self._replay_plan = learner, plan, replay_plan
        self._dataset, self._episodes, self._rank = dataset, episodes, rank
        self._sizes = updates_per_training_step(plan.steps_per_epoch)
        self.is_prioritized = replay_plan.alpha is not None
        self.replay: Replay | None = None
        self._window: Iterator[Arrays] | None = None
        self._owed_steps = 0.0

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator["OfflineStream"]:
        for self._size in self._sizes:  # noqa: B020
            yield self

    def follow(self, needs: ReplayNeeds) -> None:
        self._replay_plan.follow(needs, self.replay)

    def stored(self) -> Iterator[Arrays]:
        if self.replay is None:
            yield from self._fill()
        elif self._window is not None:
            samples = self._size * self._replay_plan.samples_per_rank
            self._owed_steps += samples / self._replay_plan.ratio
            while self._owed_steps > 0:
                self._owed_steps -= self._dataset.block_steps
                yield next(self._window)

    def keep(self, block: Arrays) -> None:
        if self.replay is None:
            self.replay = self._replay_plan.open(block)
        self.replay.add(block)

    def collections(self) -> Iterator[Arrays]:
        left = (self._plan.total_steps or math.inf) - self._learner.env_steps
        return itertools.repeat({}, int(min(self._size, left)))

    def store(self, collection: Arrays) -> int:
        return 1

    def minibatches(self) -> Iterator[Arrays]:
        assert self.replay is not None
        beta = self._replay_plan.beta(self._plan.remaining(self._learner.env_steps))
        batch, self._rows = self.replay.sample(self._replay_plan.batch_size, self._generator, beta)
        yield batch

    def reprioritize(self, priorities: np.ndarray) -> None:
        assert self.replay is not None
        self.replay.reprioritize(self._rows, priorities)

    def _fill(self) -> Iterator[Arrays]:
        learner, dataset = self._learner, self._dataset
        seed = derive_seed(self._plan.seed, Stream.REPLAY, self._rank, learner.env_steps)
        self._generator = np.random.default_rng(seed)
        steps = dataset.lengths[self._episodes].sum()
        if not learner.sum_over_ranks(int(steps > self._replay_plan.capacity))[0]:
            yield from in_lockstep(self._blocks(dataset.pieces(self._episodes)), learner)
            # Short episodes and stacks that do not slide take more room than their steps.
            if not learner.sum_over_ranks(int(len(self.replay or ()) < steps))[0]:
                return
        passes = (
            dataset.pieces(dataset.shuffled(self._episodes, self._generator)) for _ in itertools.count()
        )
        self._window = self._blocks(itertools.chain.from_iterable(passes))
        yield from itertools.islice(self._window, math.ceil(self._replay_plan.capacity / dataset.block_steps))

    def _blocks(self, pieces: Iterator[Arrays]) -> Iterator[Arrays]:
        return with_blanks(self._dataset.blocks([pieces]), self._learner, self._plan.spec)
