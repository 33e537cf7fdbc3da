"""Hindsight experience replay (Andrychowicz et al. 2017, arXiv:1707.01495), with its "future" strategy."""

from typing import NamedTuple

import numpy as np

from rl_lightning.core.arrays import Arrays, Forms
from rl_lightning.core.contracts import PACKED_INFO
from rl_lightning.data.replay.storage import Rows, Storage
from rl_lightning.envs.goals import GoalRules

_ACHIEVED = ("observation", "achieved_goal")
_DESIRED = ("observation", "desired_goal")


class NewGoals(NamedTuple):
    """The columns of a minibatch that get another goal, and those goals."""

    columns: np.ndarray
    goals: np.ndarray

    def write_into(self, observed: Arrays) -> None:
        observed[_DESIRED][:, self.columns] = self.goals


class Hindsight:
    """Gives `share` of the samples a goal that their episode reached at that step or a later one."""

    def __init__(self, storage: Storage, goal_rules: GoalRules, share: float) -> None:
        self._storage = storage
        self._goal_rules = goal_rules
        self._share = share
        self.forms: Forms = {("steps_left",): ((storage.size,), np.int32)}

    def attach(self, arrays: Arrays) -> None:
        self._steps_left = arrays["steps_left",]  # Counting the row itself. 0 while its episode goes on.

    def add(self, rows: Rows, has_ended: np.ndarray) -> None:
        storage = self._storage
        self._steps_left[storage.slots(*rows)] = 0
        for env, last in zip(*rows.where(has_ended), strict=True):
            count = min(storage.step[storage.slots(env, last)], last - storage.tail[env]) + 1
            self._steps_left[storage.slots(env, last - np.arange(count))] = np.arange(1, count + 1)

    def relabel(
        self,
        rows: Rows,
        slots: np.ndarray,
        reward: np.ndarray,
        terminated: np.ndarray,
        generator: np.random.Generator,
    ) -> NewGoals:
        """Draw goals for `rows`, and rewrite `reward` and `terminated`, which belong to `[W, N]` `slots`."""
        storage = self._storage
        columns = np.flatnonzero(generator.random(len(rows.env)) < self._share)
        infos = storage.fields.get(PACKED_INFO)
        if infos is not None and self._goal_rules.needs_info:
            # Steps from a file may lack it, and keep their goals.
            columns = columns[infos[slots[:, columns], 0].all(0)]
        env, number = rows.where(columns)
        left = self._steps_left[storage.slots(env, number)]
        left = np.where(left > 0, left, storage.head[env] - number)
        later = storage.slots(env, number + (generator.random(len(env)) * left).astype(np.int64))
        if not len(columns):
            return NewGoals(columns, np.zeros(()))
        goals = storage.observed(env, storage.frames_of(later, successor=True), _ACHIEVED)[_ACHIEVED]

        frames = storage.frames_of(slots[:, columns], successor=True)
        achieved, former = (storage.observed(env, frames, key)[key] for key in (_ACHIEVED, _DESIRED))
        achieved, former, desired = (
            values.reshape(-1, *goals.shape[1:])
            for values in (achieved, former, np.broadcast_to(goals, achieved.shape))
        )
        packed = [] if infos is None else [infos[slots[:, columns].reshape(-1)]]
        reward[:, columns] = self._goal_rules.reward(achieved, desired, *packed).reshape(frames.shape)
        ends = terminated[:, columns].reshape(-1)
        if ends.any():  # An end that the old goal does not explain, such as a fall, stands under any goal.
            ends[ends] = ~self._goal_rules.terminated(*(each[ends] for each in (achieved, former, *packed)))
        terminated[:, columns] = (ends | self._goal_rules.terminated(achieved, desired, *packed)).reshape(
            frames.shape
        )
        return NewGoals(columns, goals)
