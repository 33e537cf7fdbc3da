"""Rings of transitions, one per env, in which every observation or frame is stored once."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rl_lightning.core.arrays import Arrays, Forms, Key
from rl_lightning.data.replay.stacks import Stack

OBSERVED = ("observation", "action_mask")
"""Fields whose `next_` twin is the same field of the following step."""

# An episode has one observation more than it has steps. This much room covers episodes of 16 steps or more.
_SPARE_FRAMES = 1 / 16
_FEW_STEPS = 64  # Up to here, a loop over them is quicker than whole-array operations.


class Rows(NamedTuple):
    """Transitions by their env and their number among all that it has ever added.

    A number is never used twice, so it also tells whether a row has been overwritten.
    """

    env: np.ndarray
    number: np.ndarray

    def where(self, mask: np.ndarray) -> "Rows":
        return Rows(self.env[mask], self.number[mask])


def successor_key(key: Key) -> Key:
    return (f"next_{key[0]}", *key[1:])


class Storage:
    """An env's rows from `tail` up to `head` are whole. Observations lie in a ring of their own, of frames.

    A row leaves when either ring needs its place.

    Args:
        fields: the shape and dtype of each field of one transition, without the `next_` twins.
        stacks: the observed fields that are stacks of frames.
    """

    def __init__(self, fields: Forms, stacks: Mapping[Key, Stack], num_envs: int, capacity: int) -> None:
        self.num_envs = num_envs
        self.length = -(-capacity // num_envs)
        self.size = self.length * num_envs
        self.stacks = dict(stacks)
        self._depth = max((stack.depth for stack in stacks.values()), default=1)
        self._frames_length = self.length + int(self.length * _SPARE_FRAMES) + 3 * self._depth
        self.forms: Forms = {
            **{("ring", name): ((num_envs,), np.int64) for name in ("head", "tail", "frames", "opening")},
            ("row", "step"): ((self.size,), np.int32),
            ("row", "frame"): ((self.size,), np.int64),
            ("row", "hop"): ((self.size,), np.uint8),
        }
        for key, (shape, dtype) in fields.items():
            if key[0] in OBSERVED:
                frame = stacks[key].frame_shape(shape) if key in stacks else shape
                self.forms[("frames", *key)] = ((self._frames_length * num_envs, *frame), dtype)
            else:
                self.forms[("fields", *key)] = ((self.size, *shape), dtype)

    def attach(self, arrays: Arrays) -> None:
        self.head, self.tail = arrays["ring", "head"], arrays["ring", "tail"]
        self._frames_head = arrays["ring", "frames"]
        self._opening = arrays["ring", "opening"]  # The number of the first row of the episode under way.
        self.step = arrays["row", "step"]
        """For each slot, how many rows of its episode came before."""
        self._frame = arrays["row", "frame"]  # The number of the observation's newest frame.
        self._hop = arrays["row", "hop"]  # How much further on the next observation's newest frame is.
        self.fields = {key[1:]: array for key, array in arrays.items() if key[0] == "fields"}
        self._frames = {key[1:]: array for key, array in arrays.items() if key[0] == "frames"}

    def __len__(self) -> int:
        return int((self.head - self.tail).sum())

    def is_empty(self) -> bool:
        return self.head.tobytes() == self.tail.tobytes()

    def slots(self, env: np.ndarray, number: np.ndarray) -> np.ndarray:
        """Where rows lie in `fields`."""
        return self._places(env, number, self.length)

    def frames_of(self, slots: np.ndarray, successor: bool | np.ndarray = False) -> np.ndarray:
        """What `observed` needs to find the rows' observations, or where `successor` their next ones."""
        frames = self._frame[slots]
        if successor is False:
            return frames
        return frames + (self._hop[slots] if successor is True else self._hop[slots] * successor)

    def both_frames_of(self, slots: np.ndarray) -> np.ndarray:
        """For `[1, N]` slots: `frames_of` their observations, above those of their next ones."""
        frames = self._frame.take(slots)
        return np.concatenate([frames, frames + self._hop.take(slots)])

    def observed(self, env: np.ndarray, frames: np.ndarray, within: Key = ()) -> Arrays:
        """The observed fields, or those whose keys start with `within`."""
        places, found = self._frame_slots(env, frames), {}
        for key, ring in self._frames.items():
            if key[: len(within)] == within:
                if (stack := self.stacks.get(key)) is None:
                    found[key] = ring.take(places, axis=0)
                else:
                    parts = ring.take(self._stack_slots(env, frames, stack), axis=0)
                    found[key] = stack.join(parts, frames.shape)
        return found

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.tail, self.head

    def steps_of(self, rows: Rows) -> np.ndarray:
        return self.step[self.slots(*rows)]

    def values_of(self, key: Key, rows: Rows) -> np.ndarray:
        return self.fields[key][self.slots(*rows)]

    def distinct_frames(self, key: Key, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The frames that an observed field and its `next_` twin are made of, and their places in those."""
        stack, env, own = self.stacks.get(key), rows.env, self.slots(*rows)
        frames = np.stack([self.frames_of(own), self.frames_of(own, successor=True)])
        slots = self._stack_slots(env, frames, stack) if stack else self._frame_slots(env, frames)
        distinct, places = np.unique(slots, return_inverse=True)
        return self._frames[key][distinct], places.reshape(slots.shape).astype(np.int32)

    def skip_to(self, numbers: np.ndarray, steps: np.ndarray) -> None:
        """While it is empty: each env's first row will have this number, and be so far into its episode."""
        self.head[:] = self.tail[:] = numbers
        self._opening[:] = numbers - steps

    def pieces(self, block: Arrays) -> Iterator[Arrays]:
        """A `[T, B]` block, in parts short enough not to overwrite themselves."""
        steps = len(block["valid",])
        most = min(self.length, (self._frames_length - self._depth) // (2 * self._depth))
        for start in range(0, steps, most):
            yield block if steps <= most else {key: rows[start : start + most] for key, rows in block.items()}

    def add(self, piece: Arrays) -> Rows:
        """Append the valid steps of one of `pieces`, and return their rows in the order of `valid`."""
        if self.num_envs == 1 and not self.stacks and (rows := self._extend(piece)) is not None:
            return rows
        valid = piece["valid",]
        number = valid.cumsum(0) + (self.head - 1)
        opening = np.maximum.accumulate(np.where(valid & piece["first",], number, self._opening))
        opens = valid & (piece["first",] | (number == self.tail))  # No row before it has its observation.
        hop = self._hops(piece)
        newest = (hop + opens * self._depth).cumsum(0) + (self._frames_head - 1)
        self._evict(number[-1] + 1, newest[-1] + 1)

        at = valid.nonzero()
        rows = Rows(at[1], number[at])
        slots = self.slots(*rows)
        frame = newest - hop
        self.step[slots], self._frame[slots], self._hop[slots] = (number - opening)[at], frame[at], hop[at]
        for key, ring in self.fields.items():
            ring[slots] = piece[key][at]
        self._write_frames(piece, at, opens, hop, frame)
        self._opening[:], self._frames_head[:] = opening[-1], newest[-1] + 1
        self.head[:] = number[-1] + 1
        return rows

    def _extend(self, piece: Arrays) -> Rows | None:
        """`add` with far fewer NumPy calls, for a few steps of a lone env, if no ring wraps."""
        head, tail, frames_head = self.head.item(), self.tail.item(), self._frames_head.item()
        firsts, slot, place = piece["first",].tobytes(), head % self.length, frames_head % self._frames_length
        count, new_frames = len(firsts), len(firsts) + firsts.count(1)
        if head == tail or count > _FEW_STEPS or b"\0" in piece["valid",].tobytes():
            return None
        if slot + count > self.length or place + new_frames > self._frames_length:
            return None
        tail = max(tail, head + count - self.length)
        if (
            tail >= head
            or self._frame.item(tail % self.length) < frames_head + new_frames - self._frames_length
        ):
            return None
        step, frame = head - self._opening.item(), frames_head - 1
        for row, is_first in enumerate(firsts):
            if is_first:
                step, frame, self._opening[0] = 0, frame + 1, head + row
                for key, ring in self._frames.items():
                    ring[frame % self._frames_length] = piece[key][row, 0]
            self.step[slot + row], self._frame[slot + row], self._hop[slot + row] = step, frame, 1
            step, frame = step + 1, frame + 1
        slots = slice(slot, slot + count)
        for key, ring in self.fields.items():
            ring[slots, None] = piece[key]
        successors: Any = slice(place, place + count)
        if new_frames > count:
            successors = (self._frame[slots] + 1) % self._frames_length
        for key, ring in self._frames.items():
            ring[successors] = piece[successor_key(key)][:, 0]
        self.tail[0], self._frames_head[0], self.head[0] = tail, frames_head + new_frames, head + count
        return Rows(np.zeros(count, np.int64), np.arange(head, head + count))

    def _hops(self, piece: Arrays) -> np.ndarray:
        """The frames that each step's next observation needs: one, or all where a stack has not slid."""
        valid = piece["valid",]
        if not self.stacks:
            return valid.view(np.uint8)
        slides = np.ones(valid.size, bool)
        for key, stack in self.stacks.items():
            before, after = (piece[each] for each in (key, successor_key(key)))
            slides &= stack.slides(*(side.reshape(-1, *side.shape[2:]) for side in (before, after)))
        return valid * np.where(slides, 1, self._depth).reshape(valid.shape)

    def _evict(self, head: np.ndarray, frames_head: np.ndarray) -> None:
        np.maximum(self.tail, head - self.length, out=self.tail)
        oldest_kept = frames_head - (self._frames_length - self._depth + 1)
        envs = np.arange(self.num_envs)
        if (self._frame[self.slots(envs, self.tail)] < oldest_kept).any():
            # Each row has a frame of its own, so no more rows can go than frames come.
            ahead = self.tail + np.arange((frames_head - self._frames_head).max())[:, None]
            self.tail += ((ahead < self.head) & (self._frame[self.slots(envs, ahead)] < oldest_kept)).sum(0)

    def _write_frames(
        self, piece: Arrays, at: tuple[np.ndarray, ...], opens: np.ndarray, hop: np.ndarray, frame: np.ndarray
    ) -> None:
        newest = frame + hop
        places = self._frame_slots(at[1], newest[at])
        for key, ring in self._frames.items():
            values = piece[successor_key(key)]
            if key in self.stacks:
                newest_frames = self.stacks[key].newest(values.reshape(-1, *values.shape[2:]))
                values = newest_frames.reshape(*values.shape[:2], *newest_frames.shape[1:])
            ring[places] = values[at]
        if opens.any():
            self._write_whole({key: piece[key] for key in self._frames}, opens, frame)
        if self.stacks and (jumps := hop > 1).any():
            self._write_whole({key: piece[successor_key(key)] for key in self.stacks}, jumps, newest)

    def _write_whole(self, values: Arrays, mask: np.ndarray, frame: np.ndarray) -> None:
        env, frames = mask.nonzero()[1], frame[mask]
        for key, whole in values.items():
            if (stack := self.stacks.get(key)) is None:
                self._frames[key][self._frame_slots(env, frames)] = whole[mask]
            else:
                self._frames[key][self._stack_slots(env, frames, stack)] = stack.split(whole[mask])

    def _frame_slots(self, env: np.ndarray, frames: np.ndarray) -> np.ndarray:
        return self._places(env, frames, self._frames_length)

    def _places(self, env: np.ndarray, number: np.ndarray, length: int) -> np.ndarray:
        # On a minibatch, each NumPy call costs more than its arithmetic.
        return number % length if self.num_envs == 1 else env * length + number % length

    def _stack_slots(self, env: np.ndarray, frames: np.ndarray, stack: Stack) -> np.ndarray:
        return self._frame_slots(env[..., None], frames[..., None] + np.arange(1 - stack.depth, 1))
