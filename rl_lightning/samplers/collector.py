"""The loop that fills `[T, B]` arrays. The serial sampler and every worker run the same one."""

from collections.abc import Callable

import numpy as np

from rl_lightning.core.contracts import Statistics
from rl_lightning.core.policy import Policy
from rl_lightning.core.seeding import Stream, derive_seed
from rl_lightning.core.spaces import Layout
from rl_lightning.envs.opening import open_envs
from rl_lightning.samplers.acting import Acting
from rl_lightning.samplers.contract import Block, Job


def _leaves(name: str, layout: Layout, arrays: list[np.ndarray]) -> Block:
    return {(name, *leaf.key): array for leaf, array in zip(layout.leaves, arrays, strict=True)}


class Collector:
    """Collects from the envs numbered `columns` of a job. All randomness follows an env's number.

    Args:
        policy: a copy for acting, which this keeps.
        on_progress: called after every step, to show that nothing hangs.
    """

    def __init__(
        self, job: Job, columns: range, policy: Policy, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self._job = job
        self._columns = columns
        self._policy = policy
        self._on_progress = on_progress
        self._generators = [np.random.default_rng(seed) for seed in self._seeds(Stream.NOISE)]
        self._envs = envs = open_envs(job.maker, len(columns), columns.start, job.wait_reset, on_progress)
        try:
            envs.reset(self._seeds(Stream.ENV))
            on_progress()
            self._acting = acting = Acting(policy, envs, explore=True, compiled=job.compiled)
            acting.place[:] = (job.rank * job.num_envs + np.array(columns)) / max(
                job.ranks * job.num_envs - 1, 1
            )
            self._decorrelate()
        except BaseException:
            envs.close()
            raise
        self.uses_team = acting.uses_team
        self._block: Block = {}
        state: Block = {("state", name): part for name, part in acting.state.items()}
        self._at_start, self._before_acting = ({}, state) if job.for_replay else (state, {})
        past = {
            **_leaves("previous_action", envs.spec.actions, acting.previous_action),
            ("previous_reward",): acting.previous_reward,
        }
        self._before_step: Block = {
            **_leaves("observation", envs.spec.observations, envs.observation),
            **_leaves("action", envs.spec.actions, acting.action),
            **({} if job.for_replay else past),
            ("first",): envs.first,
            ("action_mask",): envs.action_mask,
            **{(name,): extra for name, extra in acting.extras.items()},
        }
        self._after_step: Block = {
            **_leaves("next_observation", envs.spec.observations, envs.next_observation),
            **{(name,): getattr(envs, name) for name in ("reward", "terminated", "truncated", "valid")},
            **({("next_action_mask",): envs.next_action_mask} if job.for_replay else {}),
        }

    def layout(self) -> dict[tuple[str, ...], tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of each field of the whole job's block."""
        return {
            key: (
                (1 if key in self._at_start else self._job.rollout_steps, self._job.num_envs, *row.shape[1:]),
                row.dtype,
            )
            for key, row in (
                self._before_step | self._after_step | self._at_start | self._before_acting
            ).items()
        }

    def collect(self, block: Block) -> Statistics:
        """Fill this collector's columns of `block`."""
        if block is not self._block:
            self._block = block
            moments = (self._before_acting, self._before_step, self._after_step)
            self._copies = list(zip(*map(self._plan_copies, moments), strict=True))
        for key, row in self._at_start.items():
            block[key][0, self._columns.start : self._columns.stop] = row
        acting, envs = self._acting, self._envs
        noise = self._draw_noise(self._job.rollout_steps)
        for draw, (ahead, before, after) in zip(noise, self._copies, strict=True):
            for target, source in ahead:
                target[:] = source
            acting.noise[...] = draw
            acting.act()
            for target, source in before:
                target[:] = source
            envs.step(acting.action)
            for target, source in after:
                target[:] = source
            self._on_progress()
        if self._job.wait_reset:
            envs.wake()
        return self._take_statistics()

    def close(self) -> None:
        self._envs.close()

    def _plan_copies(self, fields: Block) -> list[list[tuple[memoryview, memoryview]]]:
        """For each step, the bytes to copy and where to. A memoryview does that far quicker than NumPy."""
        own = slice(self._columns.start, self._columns.stop)
        sources = {key: row.data.cast("B") for key, row in fields.items() if row.size}
        return [
            [(self._block[key][step, own].data.cast("B"), source) for key, source in sources.items()]
            for step in range(self._job.rollout_steps)
        ]

    def _seeds(self, stream: Stream) -> list[int]:
        return [derive_seed(self._job.seed, stream, column) for column in self._columns]

    def _draw_noise(self, steps: int) -> np.ndarray:
        noise = np.empty((steps, *self._acting.noise.shape), np.float32)
        for column, generator in enumerate(self._generators):
            noise[:, column] = self._policy.draw_noise(generator, steps)
        return noise

    def _decorrelate(self) -> None:
        """Give each env a head start of its own length, neither stored nor counted."""
        most = self._job.max_decorrelation_steps
        if not most:
            return
        # The wait comes first, so that memory and previous action are right when collection starts.
        waits = [np.random.default_rng(seed).integers(most + 1) for seed in self._seeds(Stream.STAGGER)]
        for step in range(most):
            self._envs.idle = [step < int(wait) for wait in waits]
            self._acting.noise[...] = self._draw_noise(1)[0]
            self._acting.act()
            self._envs.step(self._acting.action)
            self._envs.wake()
            self._on_progress()
        self._take_statistics()

    def _take_statistics(self) -> Statistics:
        episodes, self._envs.episodes = self._envs.episodes, []
        info = self._envs.info.take()
        return Statistics(
            [episode.score for episode in episodes], [episode.length for episode in episodes], info
        )
