"""One metric of each group of runs: what a figure and a table both start from."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rl_lightning.core import checks
from rl_lightning.experiments.results.grouping import group_runs
from rl_lightning.experiments.results.logs import Curve
from rl_lightning.experiments.results.run import Run
from rl_lightning.experiments.results.statistics import smoothed

_RETURNS = {"eval/return": "Evaluation return", "train/return": "Training return"}
_NEARLY_ALL = 0.9


class Member(NamedTuple):
    run: Run
    curve: Curve
    trouble: str | None
    """Why the curve is not whole."""


class Series(NamedTuple):
    env: str
    label: str
    members: list[Member]

    @property
    def curves(self) -> list[Curve]:
        return [member.curve for member in self.members if len(member.curve.steps)]

    def troubles(self) -> str:
        counts = Counter(member.trouble for member in self.members if member.trouble)
        return ", ".join(f"{count} {trouble}" for trouble, count in counts.items())


def gather(
    runs: Sequence[Run], metric: str | None, group_by: str | Sequence[str] | None, smooth: float
) -> tuple[list[Series], str]:
    """Each group's series, and the name of the quantity."""
    if not runs:
        raise ValueError("There are no runs in this selection.")
    window = checks.number("smooth", smooth, low=0)
    groups = group_runs(runs, group_by)
    if metric is not None and not any(run.has(metric) for run in runs):
        known = {name for run in runs for name in run.metrics}
        raise ValueError(f"No run has logged {metric!r}.{checks.suggestion(metric, known)}")
    metrics = [metric] * len(groups) if metric else _best_returns([group.runs for group in groups])
    is_mixed = len(set(metrics)) > 1
    every = []
    for group, name in zip(groups, metrics, strict=True):
        curves = [smoothed(run.curve(name), window) for run in group.runs]
        longest = max(curve.steps.max(initial=0) for curve in curves)
        members = [
            Member(run, curve, _trouble(run, curve, longest))
            for run, curve in zip(group.runs, curves, strict=True)
        ]
        label = f"{group.label} [training]" if is_mixed and name == "train/return" else group.label
        every.append(Series(group.env, label, members))
    return every, "Return" if is_mixed else _RETURNS.get(metrics[0], metrics[0])


def _best_returns(groups: list[list[Run]]) -> list[str]:
    """A return that all groups have, if there is one, so that like is compared with like."""
    offered = [[name for name in _RETURNS if any(run.has(name) for run in runs)] for runs in groups]
    for name in _RETURNS:
        if all(name in names for names in offered if names):
            return [name] * len(groups)
    return [next(iter(names), "eval/return") for names in offered]


def _trouble(run: Run, curve: Curve, longest: float) -> str | None:
    if run.state not in ("finished", "unknown"):
        return run.state
    if not len(curve.steps):
        return "with no data"
    return "ended early" if run.state == "unknown" and curve.steps[-1] < _NEARLY_ALL * longest else None
