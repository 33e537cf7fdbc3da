"""`read_runs`: from folders to a figure and a table."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rl_lightning.core import charts, checks
from rl_lightning.experiments.results import figures
from rl_lightning.experiments.results.run import Run, find_runs
from rl_lightning.experiments.results.series import gather
from rl_lightning.experiments.results.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Runs(list[Run]):
    """A list of runs. `Runs(run for run in runs if ...)` selects some."""

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        metric: str | None = None,
        group_by: str | Sequence[str] | None = None,
        smooth: float = 0,
        title: str | None = None,
    ) -> "Figure":
        """A panel per env, and in it each group's interquartile mean with a 95% bootstrap interval.

        Args:
            path: a .pdf, .png or .svg file to save it to.
            metric: None is `eval/return`, or `train/return` if only that is common to all groups.
            group_by: the settings that tell groups apart. None finds those that vary.
            smooth: average each run over this many env steps up to each point.
        """
        figure = figures.draw(*gather(self, metric, group_by, smooth), title)
        if path is not None:
            charts.save(figure, path)
        return figure

    def table(
        self, *, metric: str | None = None, group_by: str | Sequence[str] | None = None, smooth: float = 0
    ) -> Table:
        """The final scores. The arguments are as in `plot`."""
        return Table(*gather(self, metric, group_by, smooth))


def read_runs(*paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> Runs:
    """Every run in these folders or CSV files, from this library, Stable-Baselines3, rlpyt or rlkit."""
    found: dict[Path, Run] = {}
    given = [each for path in paths for each in ([path] if isinstance(path, str | os.PathLike) else path)]
    for path in (Path(each).expanduser() for each in given or ["runs"]):
        if not path.exists():
            near = map(str, path.parent.iterdir()) if path.parent.is_dir() else []
            raise FileNotFoundError(f"There is no folder {path}.{checks.suggestion(path, near)}")
        if not (runs := list(find_runs(path))):
            raise ValueError(
                f"{path} holds no run: no progress.csv, metrics.csv, monitor.csv or TensorBoard events."
            )
        for run in runs:
            found.setdefault(run.path.resolve(), run)
    return Runs(found.values())
