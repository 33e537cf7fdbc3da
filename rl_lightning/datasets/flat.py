"""Arrays with a row per step, in an HDF5 or an `.npz` file, named as in D4RL."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_lightning.core import checks, extras
from rl_lightning.core.arrays import Arrays
from rl_lightning.core.specs import Spec
from rl_lightning.datasets.base import BadDataError, Dataset
from rl_lightning.datasets.npy import NpyArchive

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("timeouts", "next_observations")
_SCANNED_AT_ONCE = 2**22


class FlatDataset(Dataset):
    """An episode ends at a terminal, at a timeout, or where the next row does not start from its successor.

    Args:
        spec: the env's spaces. Without them they are read off the data.
    """

    def open(self, spec: Spec | None, is_hdf5: bool) -> None:
        self._columns = self._open_columns(is_hdf5)
        observations = self._columns["observations"]
        self._rows = observations.shape[0] if observations.shape else 0
        for field, column in self._columns.items():
            if column.dtype.kind not in "biuf":
                raise BadDataError(
                    self.path, field, f"holds {column.dtype} values, which are never unpickled. Save numbers."
                )
            self.require_length(field, column, self._rows, "observations has")
        if not self._rows:
            raise BadDataError(self.path, "observations", "is empty.")
        self.spec = spec or Spec(self._observation_space(), self._action_space())
        if self.spec.observations.is_nested or self.spec.actions.is_nested:
            raise ValueError(
                f"{self.path} holds plain arrays, but the env has {spec}. Use a Minari data set."
            )
        self._index_episodes()

    def read(self, episodes: range, most: int) -> Iterator[Arrays]:
        """Many episodes at once, since they may each be a single step."""
        own = slice(episodes.start, episodes.stop)
        starts, stops = self._starts[own], self._starts[own] + self.lengths[own]
        for start in range(starts[0], stops[-1], most):
            rows = np.arange(start, min(start + most, stops[-1]))
            episode = starts.searchsorted(rows, side="right") - 1
            piece = self._read_rows(start, start + len(rows))
            piece = self.marked(piece, rows == starts[episode], rows == stops[episode] - 1)
            is_kept = rows < stops[episode]
            yield piece if is_kept.all() else {key: values[is_kept] for key, values in piece.items()}

    def _open_columns(self, is_hdf5: bool) -> dict[str, Any]:
        h5py = extras.require("h5py", "offline", f"Reading {self.path}") if is_hdf5 else None
        with self.reading("the list of fields"):
            if h5py is None:
                archive = NpyArchive(self.path, self.resources)
                names, column = archive.names, archive.rows
            else:
                file = self.resources.enter_context(h5py.File(self.path, "r", locking=False))
                names = {name for name in file if isinstance(file[name], h5py.Dataset)}
                column = file.__getitem__
        columns = {}
        for field in (*_REQUIRED, *_OPTIONAL):
            if field in names:
                with self.reading(field):
                    columns[field] = column(field)
            elif field in _REQUIRED:
                hint = checks.suggestion(field, names - {*_REQUIRED, *_OPTIONAL}).replace(
                    "Did you mean", "Is it"
                )
                raise BadDataError(self.path, field, f"is missing. It needs {', '.join(_REQUIRED)}.{hint}")
        return columns

    def _raw(self, field: str, start: int, stop: int) -> np.ndarray:
        with self.reading(field):
            return self._columns[field][start:stop]

    def _spans(self, field: str) -> Iterator[tuple[int, int]]:
        most = max(_SCANNED_AT_ONCE // max(math.prod(self._columns[field].shape[1:]), 1), 1)
        return ((start, min(start + most, self._rows)) for start in range(0, self._rows, most))

    def _extremes(self, field: str) -> tuple[np.ndarray, np.ndarray]:
        shape = self._columns[field].shape[1:]
        parts = (self.numbers(field, self._raw(field, *span), shape, span[0]) for span in self._spans(field))
        lows, highs = zip(*((part.min(0), part.max(0)) for part in parts), strict=True)
        return np.min(lows, 0), np.max(highs, 0)

    def _choices(self, field: str) -> Space:
        low, high = (bound.astype(np.int64) for bound in self._extremes(field))
        start = np.minimum(low, 0)
        if start.size == 1:
            return spaces.Discrete((high - start).item() + 1, start=start.item())
        return spaces.MultiDiscrete(high - start + 1, start=start)

    def _observation_space(self) -> Space:
        column = self._columns["observations"]
        shape, dtype = column.shape[1:], column.dtype
        if dtype.kind in "iu" and not shape:
            return self._choices("observations")
        if dtype in (np.uint8, np.bool_):
            return spaces.Box(0, 255 if dtype == np.uint8 else 1, shape, dtype)
        return spaces.Box(-np.inf, np.inf, shape, np.float32)

    def _action_space(self) -> Space:
        if self._columns["actions"].dtype.kind != "f":
            return self._choices("actions")
        size = np.maximum(np.abs(self._extremes("actions")).max(0), 1).astype(np.float32)
        return spaces.Box(np.asarray(-size), np.asarray(size))

    def _index_episodes(self) -> None:
        terminated = self.flags("terminals", self._raw("terminals", 0, self._rows), 0)
        is_last = terminated.copy()
        is_last[-1] = True
        if "timeouts" in self._columns:
            is_last |= self.flags("timeouts", self._raw("timeouts", 0, self._rows), 0)
        has_successors = "next_observations" in self._columns
        for start, stop in self._spans("observations") if has_successors else ():
            following = self._observed("observations", start + 1, stop + 1)
            differs = self._observed("next_observations", start, stop)[: len(following)] != following
            is_last[start : start + len(following)] |= differs.any(tuple(range(1, differs.ndim)))
        stops = np.flatnonzero(is_last) + 1
        starts = np.concatenate([[0], stops[:-1]])
        # With no successor stored, the last step before a timeout has nothing to bootstrap from.
        lengths = stops - starts - (0 if has_successors else ~terminated[stops - 1])
        self._starts, self.lengths = starts[lengths > 0], lengths[lengths > 0]

    def _observed(self, field: str, start: int, stop: int) -> np.ndarray:
        return self.observations(
            field, self._raw(field, start, stop), self.spec.observations.leaves[0], start
        )

    def _read_rows(self, start: int, stop: int) -> Arrays:
        observed = self._observed("observations", start, stop + 1)
        terminated = self.flags("terminals", self._raw("terminals", start, stop), start)
        if "next_observations" in self._columns:
            successors = self._observed("next_observations", start, stop)
        else:  # A terminal step is its own successor: the next row is of another episode.
            successors = observed[np.minimum(np.arange(stop - start) + ~terminated, len(observed) - 1)]
        (action,) = self.spec.actions.leaves
        return {
            ("observation",): observed[: stop - start],
            ("next_observation",): successors,
            ("action",): self.actions("actions", self._raw("actions", start, stop), action, start),
            ("reward",): self.numbers("rewards", self._raw("rewards", start, stop), (), start).astype("f"),
            ("terminated",): terminated,
        }
