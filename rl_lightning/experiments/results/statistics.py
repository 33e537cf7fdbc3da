"""The interquartile mean over seeds and its bootstrap interval (Agarwal et al. 2021, arXiv:2108.13264)."""

import numpy as np

from rl_lightning.experiments.results.logs import Curve

_RESAMPLES = 2000
_MOST_POINTS = 200


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Over the last axis, without the lowest and the highest quarter, rounded down."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(-1)


def estimate(scores: np.ndarray) -> tuple[np.ndarray, ...]:
    """From `[points, runs]`: the middle, and the low and the high end of its 95% percentile interval.

    Every point has the same resamples of runs.
    """
    count = scores.shape[1]
    resamples = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    # Sorted, so that the order in which runs were found changes nothing.
    bounds = [np.percentile(interquartile_mean(row[resamples]), [2.5, 97.5]) for row in np.sort(scores)]
    return interquartile_mean(scores), *np.transpose(bounds)


def smoothed(curve: Curve, window: float) -> Curve:
    """Each value becomes the mean of those logged in the `window` env steps up to it."""
    if not window:
        return curve
    sums = np.concatenate([[0], np.cumsum(curve.values)])
    starts = np.searchsorted(curve.steps, curve.steps - window, side="right")
    ends = np.arange(1, len(sums))
    return Curve(curve.steps, (sums[ends] - sums[starts]) / (ends - starts))


def on_one_grid(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and `[points, runs]` values at them. A run that has ended holds its last value.

    Dropping it there would make a method look better whenever its worst seed crashed.
    """
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    steps = steps[steps >= max(curve.steps[0] for curve in curves)]
    if len(steps) > _MOST_POINTS:
        steps, spacing = np.linspace(steps[0], steps[-1], _MOST_POINTS, retstep=True)
        curves = [smoothed(curve, float(spacing)) for curve in curves]
    return steps, np.stack([np.interp(steps, *curve) for curve in curves], axis=1)
