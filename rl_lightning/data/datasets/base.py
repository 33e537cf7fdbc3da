"""What every format of stored data gives, and the checks that all of them share."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.core.actions import box_scale
from rl_lightning.core.arrays import Arrays
from rl_lightning.core.spaces import Leaf
from rl_lightning.core.specs import Spec, mask_in_observation

_MOST_OVERSHOOT = 0.5
"""How far beyond a bound an action may lie, in half-widths of its range. More than noise is other units."""


class BadDataError(ValueError):
    def __init__(self, path: Path, field: str, problem: str) -> None:
        super().__init__(f"In {path}, {field} {problem}")

    def __reduce__(self) -> Any:
        return ValueError, self.args


class Dataset:
    """The episodes at one path. It holds open files and an index, and none of the data."""

    spec: Spec
    lengths: np.ndarray
    """The steps of each episode."""
    task: dict[str, Any] | None = None
    """The env that the data says that it came from."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.resources = contextlib.ExitStack()

    def read(self, episodes: range, most: int) -> Iterator[Arrays]:
        """Their steps in order, as a batch holds them, in pieces of up to `most` with one leading dimension.

        The last step of every episode is `terminated` or `truncated`.
        """
        for episode in episodes:
            length = int(self.lengths[episode])
            for start in range(0, length, most):
                steps = np.arange(start, min(start + most, length))
                piece = self.read_steps(episode, start, start + len(steps))
                yield self.marked(piece, steps == 0, steps == length - 1)

    def read_steps(self, episode: int, start: int, stop: int) -> Arrays:
        """Observations, their successors, actions, rewards and `terminated`; and masks if there are any."""
        raise NotImplementedError

    def marked(self, piece: Arrays, is_first: np.ndarray, is_last: np.ndarray) -> Arrays:
        allowed = np.ones((len(is_first), self.spec.masks.size), bool)
        flags: Arrays = {("first",): is_first, ("truncated",): is_last & ~piece["terminated",]}
        masks: Arrays = {("action_mask",): allowed, ("next_action_mask",): allowed}
        if mask_in_observation(self.spec) is not None:
            for prefix in ("", "next_"):
                held = piece[f"{prefix}observation", "action_mask"].reshape(allowed.shape) != 0
                masks[f"{prefix}action_mask",] = held | ~held.any(1, keepdims=True)  # As at an episode's end.
        return masks | piece | flags

    @contextlib.contextmanager
    def reading(self, field: str) -> Iterator[None]:
        """Around whatever touches the file, whose libraries raise all sorts of errors."""
        try:
            yield
        except (BadDataError, PermissionError):
            raise
        except (
            OSError,
            EOFError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise BadDataError(
                self.path, field, f"is cut off or corrupt ({error}). Copy or collect the data again."
            ) from error

    def require_numbers(self, field: str, column: Any) -> None:
        if column.dtype.kind not in "biuf":
            raise BadDataError(
                self.path, field, f"holds {column.dtype} values, which are never unpickled. Save numbers."
            )

    def require_length(self, field: str, column: Any, length: int, reason: str) -> None:
        if (found := column.shape[0] if column.shape else 0) != length:
            raise BadDataError(self.path, field, f"has {found:,} rows, but {reason} {length:,}.")

    def numbers(self, field: str, values: np.ndarray, shape: tuple[int, ...], start: int) -> np.ndarray:
        """Rows from the one numbered `start` on, each of that `shape`. A lone number may have an axis."""
        if values.dtype.kind not in "biuf":
            raise BadDataError(self.path, field, f"holds {values.dtype} values, not numbers.")
        if values.shape[1:] != shape and {values.shape[1:], shape} != {(), (1,)}:
            raise BadDataError(self.path, field, f"has rows of shape {values.shape[1:]}, not {shape}.")
        values = values.reshape(len(values), *shape)
        if values.dtype.kind == "f":
            is_finite = np.abs(values) <= np.finfo(np.float32).max
            self._require(field, is_finite, start, "a NaN or an infinity")
        return values

    def observations(self, field: str, values: np.ndarray, leaf: Leaf, start: int) -> np.ndarray:
        values = self._of_leaf(field, values, leaf, start)
        stored = values.astype(leaf.observation_dtype, copy=False)
        if stored is not values and stored.dtype != np.float32:
            self._require(field, stored == values, start, f"a value that is no {stored.dtype}")
        return stored

    def actions(self, field: str, values: np.ndarray, leaf: Leaf, start: int) -> np.ndarray:
        """On a policy's scale. Those a little beyond their bounds are clipped, as on their way to an env."""
        values = self._of_leaf(field, values, leaf, start)
        if not leaf.is_box:
            return values.astype(np.int64) - leaf.start
        low, high, centre, radius = box_scale(leaf)
        clipped = values.clip(low, high)
        is_far = np.abs(values - clipped) > _MOST_OVERSHOOT * radius + 1e-6 * np.abs(centre)
        if is_far.any():
            place = tuple(np.argwhere(is_far)[0])
            raise BadDataError(
                self.path,
                field,
                f"holds {values[place]:g} in row {start + place[0]:,}, far outside the bounds of "
                f"{leaf.space} that the env or the module has. Convert the actions to those units, or clip "
                "them if the env did. Data from another env needs that env, and a new module.",
            )
        return ((clipped - centre) / np.where(radius, radius, 1)).astype(np.float32)

    def flags(self, field: str, values: np.ndarray, start: int) -> np.ndarray:
        values = self.numbers(field, values, (), start)
        self._require(field, (values == 0) | (values == 1), start, "a value other than 0 or 1")
        return values.astype(bool)

    def _of_leaf(self, field: str, values: np.ndarray, leaf: Leaf, start: int) -> np.ndarray:
        values = self.numbers(field, values, leaf.shape, start)
        if not leaf.is_box:
            is_option = ~leaf.out_of_range(values) & (values % 1 == 0)
            self._require(field, is_option, start, f"a value outside {leaf.space}")
        return values

    def _require(self, field: str, is_good: np.ndarray, start: int, what: str) -> None:
        if not is_good.all():
            row = start + int(np.argwhere(~is_good)[0, 0])
            raise BadDataError(self.path, field, f"holds {what} in row {row:,}. Mend or drop that episode.")
