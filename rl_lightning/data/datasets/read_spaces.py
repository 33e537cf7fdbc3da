"""The spaces of plain arrays that come with no env, read off their values."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from gymnasium import Space, spaces

from rl_lightning.core.specs import Spec
from rl_lightning.data.datasets.base import BadDataError
from rl_lightning.data.datasets.flat import FlatDataset

_MOST_WIDENING = 0.05  # Of the range of the data, on each side.
_MOST_UNSEEN_IDS = 1024


def read_spec(datasets: Sequence[FlatDataset]) -> Spec:
    """One that fits all of them."""
    return Spec(_observation_space(datasets), _action_space(datasets))


def _observation_space(datasets: Sequence[FlatDataset]) -> Space:
    shape, dtype = _layout(datasets, "observations")
    if dtype.kind in "iu" and not shape:
        # A final state is only ever a successor.
        low, high = map(int, _extremes(_parts(datasets, shape, "observations", "next_observations")))
        start = 0 if 0 <= low <= _MOST_UNSEEN_IDS else low
        return spaces.Discrete(high - start + 1, start=start)
    if dtype in (np.uint8, np.bool_):
        return spaces.Box(0, 255 if dtype == np.uint8 else 1, shape, dtype.type)
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def _action_space(datasets: Sequence[FlatDataset]) -> Space:
    shape, dtype = _layout(datasets, "actions")
    if dtype.kind != "f":
        return _choices(datasets, shape)
    low, high = (np.asarray(bound, np.float32) for bound in _extremes(_parts(datasets, shape, "actions")))
    slack, rounded = _MOST_WIDENING * (high.astype(float) - low), np.vectorize(_rounded_up, [np.float32])
    return spaces.Box(np.asarray(0 - rounded(-low, slack)), np.asarray(0 + rounded(high, slack)))


def _rounded_up(bound: float, slack: float) -> float:
    """The roundest number within reach, so that data from -0.98 to 0.99 gets its env's bounds of 1."""
    if not slack:
        return bound
    coarsest = math.ceil(math.log10(abs(bound) + slack))
    for power in range(coarsest, coarsest - 8, -1):
        nearest = round(float(bound), -power)
        for candidate in (nearest, round(nearest + 10.0**power, -power)):
            if candidate <= bound + slack and np.float32(candidate) >= np.float32(bound):
                return candidate
    return bound


def _choices(datasets: Sequence[FlatDataset], shape: tuple[int, ...]) -> Space:
    """A policy would take an id that the data lacks, whose value nothing has ever corrected."""
    seen: list[np.ndarray] = [np.zeros(0, np.int64)] * math.prod(shape)
    for part in _parts(datasets, shape, "actions"):
        columns = part.reshape(len(part), -1).T.astype(np.int64)
        seen = [np.union1d(ids, column) for ids, column in zip(seen, columns, strict=True)]
    for ids in seen:
        if (is_gap := np.diff(ids) > 1).any():
            raise BadDataError(
                datasets[0].path,
                datasets[0].names["actions"],
                f"has ids from {ids[0]} to {ids[-1]}, but never {ids[is_gap.argmax()] + 1}. Pass the env "
                "that they are for, or number them without gaps. Save them as floats if they are amounts.",
            )
    counts = np.reshape([len(ids) for ids in seen], shape)
    starts = np.reshape([ids[0] for ids in seen], shape)
    if len(seen) == 1:
        return spaces.Discrete(counts.item(), start=starts.item())
    return spaces.MultiDiscrete(counts, start=starts)


def _layout(datasets: Sequence[FlatDataset], field: str) -> tuple[tuple[int, ...], np.dtype]:
    first = datasets[0].columns[field]
    return first.shape[1:], np.result_type(*(each.columns[field].dtype for each in datasets))


def _parts(datasets: Sequence[FlatDataset], shape: tuple[int, ...], *fields: str) -> Iterator[np.ndarray]:
    for dataset in datasets:
        for field in fields:
            yield from dataset.scan(field, shape) if field in dataset.columns else ()


def _extremes(parts: Iterator[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    lows, highs = zip(*((part.min(0), part.max(0)) for part in parts), strict=True)
    return np.min(lows, 0), np.max(highs, 0)
