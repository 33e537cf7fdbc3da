"""What a drawn row becomes: an n-step transition, or a sequence. Neither leaves the row's episode."""

from typing import NamedTuple

import numpy as np

from rl_lightning.core.arrays import Arrays, Forms
from rl_lightning.core.contracts import PACKED_INFO, SequenceShape
from rl_lightning.data.replay.hindsight import Hindsight, NewGoals
from rl_lightning.data.replay.storage import Rows, Storage, successor_key

_IN_WINDOW = {("reward",), ("terminated",), PACKED_INFO}


class View:
    """By default it keeps nothing of its own, and a row can be drawn as soon as it is added."""

    forms: Forms
    looks_back = 0
    """The most rows before a drawn one that it needs."""

    def attach(self, arrays: Arrays) -> None:
        pass

    def add(self, piece: Arrays, rows: Rows) -> None:
        """Take note of new rows."""

    def completed_by(self, rows: Rows, has_ended: np.ndarray) -> Rows:
        """The rows that can be drawn once these have been added."""
        return rows

    def states(self, rows: Rows) -> tuple[np.ndarray, Arrays]:
        """Which of the rows have the policy's state stored, and those states."""
        return np.zeros(len(rows.env), bool), {}

    def read(self, rows: Rows, hindsight: Hindsight | None, generator: np.random.Generator) -> Arrays:
        """The `[T, N]` minibatch for N rows."""
        raise NotImplementedError


class Window(NamedTuple):
    """The rows around N drawn ones, as `[W, N]`. Places outside the episode repeat the nearest one inside."""

    slots: np.ndarray
    inside: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    new_goals: NewGoals | None

    def observed(self, storage: Storage, env: np.ndarray, frames: np.ndarray) -> Arrays:
        observed = storage.observed(env, frames)
        if self.new_goals is not None:
            self.new_goals.write_into(observed)
        return observed


def read_window(
    storage: Storage,
    rows: Rows,
    offsets: np.ndarray,
    hindsight: Hindsight | None,
    generator: np.random.Generator,
) -> Window:
    """`offsets` is `[W, 1]`, counting up through 0."""
    slots = storage.slots(rows.env, rows.number + offsets)
    inside = np.ones(slots.shape, bool)
    own = -int(offsets[0, 0])
    if len(offsets) > 1:
        step = storage.step[slots[own]]
        is_on = (rows.number + offsets < storage.head[rows.env]) & (storage.step[slots] == step + offsets)
        nearest = np.minimum(np.maximum(offsets, -step), is_on[own:].sum(0) - 1)
        slots, inside = storage.slots(rows.env, rows.number + nearest), nearest == offsets
    reward, terminated = storage.fields["reward",][slots], storage.fields["terminated",][slots]
    new_goals = None
    if hindsight is not None:
        new_goals = hindsight.relabel(rows, slots, reward, terminated, generator)
        inside[own + 1 :] &= ~np.logical_or.accumulate(terminated[own:-1])  # A new goal may end it sooner.
    return Window(slots, inside, reward, terminated, new_goals)


class Transitions(View):
    """`[1, N]` steps. `reward` is the discounted sum of up to `n_step` rewards, `next_observation` is what
    followed the last of them, and `discount` is the weight of its value.

    The sum stops early at an episode's end and at the newest row. Only a termination makes `discount` 0.
    """

    def __init__(self, storage: Storage, n_step: int, gamma: float) -> None:
        self._storage = storage
        self.forms: Forms = {}
        self.set_returns(n_step, gamma)

    def set_returns(self, n_step: int, gamma: float) -> None:
        self._offsets = np.arange(n_step)[:, None]
        self._powers = (gamma ** np.arange(n_step + 1)).astype(np.float32)

    def read(self, rows: Rows, hindsight: Hindsight | None, generator: np.random.Generator) -> Arrays:
        storage = self._storage
        if hindsight is None and len(self._offsets) == 1:
            return self._read_single_steps(rows)
        window = read_window(storage, rows, self._offsets, hindsight, generator)
        slots = last = window.slots[:1]
        batch = {key: ring.take(slots, 0) for key, ring in storage.fields.items() if key not in _IN_WINDOW}
        reward, terminated, discount = window.reward, window.terminated, self._powers[1]
        if len(self._offsets) > 1:
            steps = window.inside.sum(0, keepdims=True)
            final = (steps - 1, np.arange(steps.size))
            last, terminated, discount = window.slots[final], terminated[final], self._powers[steps]
            reward = (self._powers[:-1, None] * reward * window.inside).sum(0, keepdims=True)
            batch["truncated",] = storage.fields["truncated",][last]
        batch |= window.observed(storage, rows.env, storage.frames_of(slots))
        for key, values in window.observed(storage, rows.env, storage.frames_of(last, True)).items():
            batch[successor_key(key)] = values
        batch["reward",], batch["terminated",] = reward, terminated
        batch["discount",], batch["valid",] = discount * ~terminated, window.inside[:1]
        return batch

    def _read_single_steps(self, rows: Rows) -> Arrays:
        """They need no window, and so half of the NumPy calls."""
        storage = self._storage
        slots = storage.slots(*rows)[None]
        batch = {key: ring.take(slots, 0) for key, ring in storage.fields.items() if key != PACKED_INFO}
        for key, both in storage.observed(rows.env, storage.both_frames_of(slots)).items():
            batch[key], batch[successor_key(key)] = both[:1], both[1:]
        goes_on = ~batch["terminated",]
        batch["discount",], batch["valid",] = self._powers[1] * goes_on, goes_on | True
        return batch


class Sequences(View):
    """`[burn_in + length + n_step, N]` steps of one episode, and the `state` from before the first.

    The trained part starts at a multiple of `stride` steps into the episode. Places before the episode's
    start or after its end are not `valid`. A step's successor is the observation in the next place, even
    at the end.

    Args:
        states: the shape and dtype of each part of one env's state.
    """

    def __init__(self, storage: Storage, shape: SequenceShape, n_step: int, states: Forms) -> None:
        self._storage = storage
        self._shape = shape
        self.looks_back = shape.burn_in + 1  # The one more has the first step's previous action and reward.
        self._offsets = np.arange(-self.looks_back, shape.length + n_step)[:, None]
        # States are kept only where a burn-in starts. No two such rows are closer than this.
        self._spacing = -shape.burn_in % shape.stride or shape.stride
        self._states_length = storage.length // self._spacing + 2
        count = self._states_length * storage.num_envs
        self.forms: Forms = {key: ((count, *size), dtype) for key, (size, dtype) in states.items()}

    def attach(self, arrays: Arrays) -> None:
        self._states = {key: arrays[key] for key in self.forms}

    def add(self, piece: Arrays, rows: Rows) -> None:
        starts_burn_in = self._starts_burn_in(rows)
        if starts_burn_in.any():
            at = tuple(index[starts_burn_in] for index in piece["valid",].nonzero())
            for key, ring in self._states.items():
                ring[self._state_slots(*rows.where(starts_burn_in))] = piece[key][at]

    def states(self, rows: Rows) -> tuple[np.ndarray, Arrays]:
        starts_burn_in = self._starts_burn_in(rows)
        slots = self._state_slots(*rows.where(starts_burn_in))
        return starts_burn_in, {key: ring[slots] for key, ring in self._states.items()}

    def completed_by(self, rows: Rows, has_ended: np.ndarray) -> Rows:
        """A sequence is ready once its last place has been written, or its episode is over."""
        stride, reach = self._shape.stride, self._offsets[-1, 0]
        step = self._storage.step[self._storage.slots(*rows)]
        back = step % stride + stride * np.arange(reach // stride + 1)[:, None]
        is_ready = (back <= step) & ((back == reach) | (has_ended & (back < reach)))
        return Rows(np.broadcast_to(rows.env, back.shape), rows.number - back).where(is_ready)

    def read(self, rows: Rows, hindsight: Hindsight | None, generator: np.random.Generator) -> Arrays:
        storage, burn_in = self._storage, self._shape.burn_in
        window = read_window(storage, rows, self._offsets, hindsight, generator)
        slots, valid, offsets = window.slots[1:], window.inside[1:], self._offsets[1:]
        step = storage.step[slots[burn_in]]
        first = step + offsets <= 0
        batch = {key: ring.take(slots, axis=0) for key, ring in storage.fields.items() if key != PACKED_INFO}
        is_over = ~valid & (offsets > 0)
        frames = storage.frames_of(np.where(is_over, window.slots[:-1], slots), successor=is_over)
        batch |= window.observed(storage, rows.env, frames)
        batch["first",], batch["valid",] = first, valid
        batch["reward",], batch["previous_reward",] = window.reward[1:] * valid, window.reward[:-1] * ~first
        batch["terminated",] = window.terminated[1:] & valid
        batch["truncated",] &= valid
        for key, ring in storage.fields.items():
            if key[0] == "action":
                batch[("previous_action", *key[1:])] = previous = ring.take(window.slots[:-1], axis=0)
                previous[first] = 0
        for key, ring in self._states.items():
            batch[key] = state = ring.take(self._state_slots(rows.env, rows.number - burn_in)[None], axis=0)
            state[:, step <= burn_in] = 0
        return batch

    def _starts_burn_in(self, rows: Rows) -> np.ndarray:
        step = self._storage.step[self._storage.slots(*rows)]
        return (step > 0) & ((step + self._shape.burn_in) % self._shape.stride == 0)

    def _state_slots(self, env: np.ndarray, number: np.ndarray) -> np.ndarray:
        return env * self._states_length + number // self._spacing % self._states_length
