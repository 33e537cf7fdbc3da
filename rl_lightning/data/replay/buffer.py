"""Replay in the host's memory."""

from collections.abc import Callable, Mapping

import numpy as np

from rl_lightning.core.arrays import Arrays, Forms, Key, bytes_of
from rl_lightning.core.contracts import PACKED_INFO, SequenceShape, TaskShape
from rl_lightning.data.replay.hindsight import Hindsight
from rl_lightning.data.replay.selectors import PerTask, Prioritized, Uniform
from rl_lightning.data.replay.stacks import Stack
from rl_lightning.data.replay.storage import Rows, Storage
from rl_lightning.data.replay.views import Sequences, Transitions, View
from rl_lightning.envs.goals import GoalRules


class Replay:
    """Storage, a selector and a view, with or without hindsight. It takes no memory until `open`.

    Args:
        fields: the shape and dtype of each field of one step, without the `next_` twins and `valid`.
        capacity: the most transitions held, over all envs.
        stacks: the observations that are stacks of frames.
        sequences: sample sequences of this shape rather than transitions.
        per_task: group a minibatch's transitions by env, and add a context from each.
        alpha: the exponent of priorities, or None for uniform draws.
        hindsight: the env's rules for goals, and the share of samples that get a new one.
        first_priorities: gives priorities to a minibatch of new samples, which otherwise get the highest.
    """

    def __init__(
        self,
        fields: Forms,
        *,
        num_envs: int,
        capacity: int,
        gamma: float,
        n_step: int = 1,
        stacks: Mapping[Key, Stack] | None = None,
        sequences: SequenceShape | None = None,
        per_task: TaskShape | None = None,
        alpha: float | None = None,
        hindsight: tuple[GoalRules, float] | None = None,
        first_priorities: Callable[[Arrays], np.ndarray] | None = None,
    ) -> None:
        states = {key: form for key, form in fields.items() if key[0] == "state"}
        per_row = {key: form for key, form in fields.items() if key not in states}
        self.fields, self.sequences = fields if sequences else per_row, sequences
        self.storage = storage = Storage(per_row, stacks or {}, num_envs, capacity)
        self.is_prioritized = alpha is not None
        self._view: View = Transitions(storage, n_step, gamma)
        if sequences is not None:
            require_room(sequences, n_step, storage.length, num_envs)
            self._view = Sequences(storage, sequences, n_step, states)
        self._draws_any_row = alpha is None and sequences is None
        among_all = Uniform(storage) if self._draws_any_row else Prioritized(storage, alpha or 0.0)
        self._per_task = per_task and PerTask(storage, per_task)
        self._selector = self._per_task or among_all
        self._hindsight = hindsight and Hindsight(storage, *hindsight)
        self._first_priorities = first_priorities if self.is_prioritized else None
        self._parts = [storage, self._view, self._selector, *([self._hindsight] if self._hindsight else [])]
        self._forms = {key: form for part in self._parts for key, form in part.forms.items()}
        self.nbytes = bytes_of(self._forms)
        self._cut_envs: set[int] = set()  # Those that have had no step since.

    def open(self) -> "Replay":
        """Take memory."""
        arrays = {key: np.zeros(*form) for key, form in self._forms.items()}
        for part in self._parts:
            part.attach(arrays)
        return self

    def __len__(self) -> int:
        return len(self.storage)

    def set_returns(self, n_step: int, gamma: float) -> None:
        """For all transitions drawn from now on. The losses on sequences work out their own returns."""
        if isinstance(self._view, Transitions):
            self._view.set_returns(n_step, gamma)

    def can_sample(self) -> bool:
        return not self._selector.is_empty()

    def add(self, block: Arrays) -> None:
        """Store the valid steps of a `[T, B]` collection, which goes on from the last one."""
        if self._cut_envs:
            block = self._with_new_episodes(block)
        if PACKED_INFO in self.fields and PACKED_INFO not in block:  # Steps from a file may lack it.
            shape, dtype = self.fields[PACKED_INFO]
            block = {**block, PACKED_INFO: np.zeros((*block["valid",].shape, *shape), dtype)}
        for piece in self.storage.pieces(block):
            self._add(piece)

    def keep_newest(self, count: int) -> None:
        """Drop all but that many of each env's rows."""
        storage, former_tail = self.storage, self.storage.tail.copy()
        np.maximum(storage.tail, storage.head - count, out=storage.tail)
        if not self._draws_any_row:
            self._retire(former_tail)

    def sample(self, count: int, generator: np.random.Generator, beta: float = 1.0) -> tuple[Arrays, Rows]:
        """A `[T, count]` minibatch, and its rows for `reprioritize`.

        Its `weight` is `[1, count]`, and undoes the bias of priorities fully at a `beta` of 1.
        """
        rows, weight = self._selector.draw(count, generator, beta)
        batch = self._view.read(rows, self._hindsight, generator)
        if self._per_task is not None:
            context = self._view.read(self._per_task.context(rows, generator), None, generator)
            each = context["valid",].size // count
            for key, values in context.items():
                batch[("context", *key)] = values.reshape(1, count, each, *values.shape[2:])
        batch["weight",] = weight[None]
        return batch, rows

    def reprioritize(self, rows: Rows, priorities: np.ndarray) -> None:
        """Rows that have been overwritten since they were drawn are left out."""
        is_whole = self._is_whole(rows)
        self._selector.reprioritize(rows.where(is_whole), priorities[is_whole])

    def cut(self, envs: np.ndarray) -> None:
        """End these envs' episodes at their newest rows, as a time limit would. New ones follow."""
        storage = self.storage
        rows = Rows(envs, storage.head[envs] - 1).where(storage.head[envs] > storage.tail[envs])
        self._cut_envs.update(rows.env.tolist())
        terminated, truncated = storage.fields["terminated",], storage.fields["truncated",]
        rows = rows.where(~(terminated[storage.slots(*rows)] | truncated[storage.slots(*rows)]))
        truncated[storage.slots(*rows)] = has_ended = np.ones(len(rows.env), bool)
        if self._hindsight is not None:
            self._hindsight.add(rows, has_ended)
        if self.sequences is not None:
            completed = self._view.completed_by(rows, has_ended)
            # One that the last step had completed already keeps its priority.
            self._admit(completed.where(np.isnan(self.priorities(completed))))

    def priorities(self, rows: Rows) -> np.ndarray:
        return self._selector.priorities(rows)

    def highest_priority(self) -> float | None:
        """So far, which is what new rows get. None if no row has been given one."""
        return self._selector.highest() if isinstance(self._selector, Prioritized) else None

    def restore_priorities(self, rows: Rows, priorities: np.ndarray, highest: float | None = None) -> None:
        """What `priorities` and `highest_priority` gave.

        Rows that had none, or cannot be drawn here, stay as they are.
        """
        is_known = ~(np.isnan(priorities) | np.isnan(self.priorities(rows)))
        self.reprioritize(rows.where(is_known), priorities[is_known])
        if highest is not None and isinstance(self._selector, Prioritized):
            self._selector.restore_highest(highest)

    def states(self, rows: Rows) -> tuple[np.ndarray, Arrays]:
        return self._view.states(rows)

    def _with_new_episodes(self, block: Arrays) -> Arrays:
        """An env with a staggered start comes back in mid-episode, which must not pass for the cut one."""
        valid, first = block["valid",], block["first",].copy()
        envs = [env for env in self._cut_envs if valid[:, env].any()]
        first[valid.argmax(0)[envs], envs] = True
        self._cut_envs.difference_update(envs)
        return {**block, ("first",): first}

    def _add(self, piece: Arrays) -> None:
        if self._draws_any_row and self._hindsight is None:
            rows = self.storage.add(piece)
            if self._per_task is not None:
                self._per_task.add(piece, rows)
            return
        former_tail = self.storage.tail.copy()
        rows = self.storage.add(piece)
        has_ended = (piece["terminated",] | piece["truncated",])[piece["valid",]]
        if self._hindsight is not None:
            self._hindsight.add(rows, has_ended)
        if not self._draws_any_row:
            self._retire(former_tail)
            self._view.add(piece, rows)
            self._admit(self._view.completed_by(rows, has_ended))

    def _retire(self, former_tail: np.ndarray) -> None:
        """Rows that are gone, and those that needed them."""
        storage = self.storage
        if gone := int((storage.tail - former_tail).max()):
            number = former_tail + np.arange(gone + self._view.looks_back)[:, None]
            rows = Rows(np.broadcast_to(np.arange(storage.num_envs), number.shape), number)
            self._selector.retire(rows.where((number < storage.head) & ~self._is_whole(rows)))

    def _admit(self, rows: Rows) -> None:
        rows = rows.where(self._is_whole(rows))
        if len(rows.env):
            priorities = None
            if self._first_priorities is not None:  # With no hindsight, the view draws nothing.
                priorities = self._first_priorities(self._view.read(rows, None, np.random.default_rng(0)))
            self._selector.admit(rows, priorities)

    def _is_whole(self, rows: Rows) -> np.ndarray:
        earliest = rows.number
        if self._view.looks_back:
            step = self.storage.step[self.storage.slots(*rows)]
            earliest = earliest - np.minimum(step, self._view.looks_back)
        return earliest >= self.storage.tail[rows.env]


def require_room(
    shape: SequenceShape, n_step: int, length: int, num_envs: int, name: str = "replay_capacity"
) -> None:
    """Enough that a whole sequence is still there when the next one becomes ready."""
    span = shape.burn_in + shape.length + n_step
    if length < (needed := span + shape.stride):
        raise ValueError(
            f"A sequence spans {span} steps (burn_in + sequence_length + n_step), and one starts every "
            f"{shape.stride}, but {name} holds {length} steps of each of {num_envs} "
            f"envs. Raise {name} to at least {needed * num_envs:,}, or shorten the sequence."
        )
