"""Observations that are stacks of recent frames, of which only the newest needs storing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_DEEPEST = 64


class Stack(NamedTuple):
    """`depth` frames, oldest first, joined along the first or the last axis of an observation.

    Each frame is `width` entries of that axis. Methods take arrays with one leading dimension, unless they
    say otherwise.
    """

    depth: int
    width: int
    is_last_axis: bool = False

    def frame_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], self.width) if self.is_last_axis else (self.width, *shape[1:])

    def newest(self, stacks: np.ndarray) -> np.ndarray:
        return self._cut(stacks, slice(-self.width, None))

    def slides(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """For each pair, whether `after` is `before` less its oldest frame and plus a new one."""
        kept = self._cut(before, slice(self.width, None)) == self._cut(after, slice(-self.width))
        return kept.all(axis=tuple(range(1, kept.ndim)))

    def split(self, stacks: np.ndarray) -> np.ndarray:
        """To `[N, depth, *frame]`."""
        return np.stack(np.split(stacks, self.depth, -1 if self.is_last_axis else 1), axis=1)

    def join(self, frames: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
        """From `[*leading, depth, *frame]`."""
        frame = frames.shape[len(leading) + 1 :]
        if self.is_last_axis:
            return np.moveaxis(frames, len(leading), -2).reshape(*leading, *frame[:-1], -1)
        return frames.reshape(*leading, -1, *frame[1:])

    def _cut(self, stacks: np.ndarray, part: slice) -> np.ndarray:
        return stacks[..., part] if self.is_last_axis else stacks[:, part]


def find_stack(steps: Sequence[tuple[np.ndarray, np.ndarray]]) -> Stack | None:
    """How an observation is stacked, judging by some pairs of it and its successor.

    Looking at behaviour finds the stacks of any wrapper or env. A wrong guess costs capacity and no data,
    since storage keeps a whole stack whenever one fails to slide.
    """
    if not steps or steps[0][0].ndim < 2:
        return None
    before, after = (np.stack(side) for side in zip(*steps, strict=True))
    if (before == after).all():
        return None
    for is_last_axis in (False, True):
        size = before.shape[-1 if is_last_axis else 1]
        for depth in range(min(size, _DEEPEST), 1, -1):
            stack = Stack(depth, size // depth, is_last_axis)
            if size % depth == 0 and stack.slides(before, after).all() and _is_plausible(stack, before):
                return stack
    return None


def _is_plausible(stack: Stack, observations: np.ndarray) -> bool:
    """A blank half of a picture slides too, but no stack has frames that wide."""
    return stack.width <= 4 and observations[0].size > stack.depth
