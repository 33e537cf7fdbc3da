"""From the actions that a policy emits to actions in the env's own space.

A policy numbers discrete choices from 0, and sees a bounded Box as [-1, 1]. Batches hold that scale.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rl_lightning.core.spaces import Layout, Leaf

# Envs often write "unbounded" as the largest value of a dtype. Such a bound is no scale to act on.
_UNBOUNDED = 1e9


def blank_actions(layout: Layout, count: int) -> list[np.ndarray]:
    """Zeros for each leaf of `count` actions, in the dtypes that a policy emits."""
    return [np.zeros((count, *leaf.shape), np.float32 if leaf.is_box else np.int64) for leaf in layout.leaves]


def is_bounded(leaf: Leaf) -> np.ndarray:
    """Which elements of a Box have bounds on both sides."""
    box: Any = leaf.space
    return np.maximum(np.abs(box.low, dtype=np.float64), np.abs(box.high, dtype=np.float64)) < _UNBOUNDED


class BoxScale(NamedTuple):
    """An env gets `centre + radius * action`, clipped to `low` and `high`."""

    low: np.ndarray
    high: np.ndarray
    centre: np.ndarray
    radius: np.ndarray


def box_scale(leaf: Leaf) -> BoxScale:
    box: Any = leaf.space
    low, high, bounded = box.low.astype(np.float64), box.high.astype(np.float64), is_bounded(leaf)
    scale_low, scale_high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
    return BoxScale(low, high, (scale_high + scale_low) / 2, (scale_high - scale_low) / 2)


def encode_actions(layout: Layout, actions: Any, is_batch: bool = True) -> list[np.ndarray]:
    """The other way: from a batch in the env's own space to each leaf on a policy's scale."""
    leaves = []
    for leaf in layout.leaves:
        try:
            values = np.asarray(leaf.pick(actions) if is_batch else [leaf.pick(actions)], np.float64)
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{leaf.label} cannot be read as a batch from {leaf.space}.") from error
        if values.shape[1:] != leaf.shape or not values.ndim:
            raise ValueError(f"{leaf.label} has shape {values.shape}, which is no batch from {leaf.space}.")
        if not np.isfinite(values).all() or (not leaf.is_box and leaf.out_of_range(values).any()):
            raise ValueError(f"{leaf.label} holds a value outside {leaf.space}.")
        if leaf.is_box:
            _, _, centre, radius = box_scale(leaf)
            leaves.append(((values - centre) / np.where(radius, radius, 1)).astype(np.float32))
        else:
            leaves.append(values.astype(np.int64) - leaf.start)
    if len({len(values) for values in leaves}) > 1:
        raise ValueError(f"The parts of the actions have different batch sizes: {list(map(len, leaves))}.")
    return leaves


class ActionDecoder:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._decoders = [_leaf_decoder(leaf) for leaf in layout.leaves]

    def batch(self, leaves: Sequence[np.ndarray]) -> Any:
        """Batched actions, as a vector env takes them. They are new arrays, for the env to keep or edit."""
        return self._layout.assemble(self._decode(leaves))

    def each(self, leaves: Sequence[np.ndarray]) -> list[Any]:
        """One action per env."""
        if not self._layout.is_nested:
            return _rows(self._layout.leaves[0], self._decoders[0](leaves[0]))
        columns = map(_rows, self._layout.leaves, self._decode(leaves))
        return [self._layout.assemble(row) for row in zip(*columns, strict=True)]

    def _decode(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [decode(values) for decode, values in zip(self._decoders, leaves, strict=True)]


def _rows(leaf: Leaf, values: np.ndarray) -> list[Any]:
    # A Discrete action stays a NumPy scalar, as `sample` gives. An env's `contains` is slow on a Python int.
    if leaf.shape or isinstance(leaf.space, spaces.Discrete):
        return [values[index] for index in range(len(values))]  # Quicker than iterating over the array.
    return [values[index, ...] for index in range(len(values))]  # 0-d arrays, not scalars


def _leaf_decoder(leaf: Leaf) -> Callable[[np.ndarray], np.ndarray]:
    if not isinstance(leaf.space, spaces.Box):
        if not leaf.start.any():
            return lambda indices: indices.astype(leaf.dtype)
        return lambda indices: (indices + leaf.start).astype(leaf.dtype, copy=False)

    low, high, centre, radius = box_scale(leaf)
    is_scaled = bool(centre.any() or (radius != 1).any()) or leaf.dtype != np.float32

    @functools.cache
    def bounds(count: int) -> list[np.ndarray]:
        """A row per env, since on small arrays broadcasting costs more than the clipping."""
        return [np.repeat(bound[None], count, 0).astype("d" if is_scaled else "f") for bound in (low, high)]

    def decode(values: np.ndarray) -> np.ndarray:
        if not math.isfinite(sum(values.ravel().data)):
            raise FloatingPointError(
                f"The policy's {leaf.label} is NaN or infinite. Lower learning_rate, or check the encoder."
            )
        floor, ceiling = bounds(len(values))
        if not is_scaled:
            return np.minimum(np.maximum(values, floor), ceiling)
        clipped = np.minimum(np.maximum(values * radius + centre, floor), ceiling)
        return (clipped if leaf.dtype.kind == "f" else np.rint(clipped)).astype(leaf.dtype)

    return decode
