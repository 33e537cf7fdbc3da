"""Learning curves of groups of runs."""

import math
from typing import TYPE_CHECKING, Any

from rl_lightning.core.charts import COLOURS, PANELS_A_ROW, label_axes, new_figure, style
from rl_lightning.experiments.results.series import Series
from rl_lightning.experiments.results.statistics import estimate, on_one_grid

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_INK = "#222222"
_DASHES = ["-", "--", "-.", ":"]


def draw(every: list[Series], quantity: str, title: str | None) -> "Figure":
    envs = list(dict.fromkeys(series.env for series in every))
    labels = list(dict.fromkeys(series.label for series in every))
    looks = {
        label: {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index // len(COLOURS) % 4]}
        for index, label in enumerate(labels)
    }
    with style():
        entries = _legend_entries(every, looks)
        letters_a_row = 70 if len(envs) == 1 else 45 * min(len(envs), 2 if len(envs) == 4 else PANELS_A_ROW)
        columns = max(min(letters_a_row // (max(map(len, entries)) + 8), len(entries)), 1)
        figure, panels = new_figure(len(envs), math.ceil(len(entries) / columns))
        for series in every:
            _draw_series(panels[envs.index(series.env)], series, looks[series.label])
        for env, axes in zip(envs, panels, strict=True):
            place = axes.get_subplotspec()
            label_axes(axes, env, quantity if place and place.is_first_col() else "")
        if title:
            (panels[0].set_title if len(envs) == 1 else figure.suptitle)(title)
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns)
    return figure


def _draw_series(axes: "Axes", series: Series, look: dict[str, Any]) -> None:
    if not series.curves:
        return
    steps, values = on_one_grid(series.curves)
    middle, low, high = estimate(values)
    marker = "o" if len(steps) == 1 else None
    axes.plot(steps, middle, linewidth=1.6, marker=marker, label=series.label, **look)
    axes.fill_between(steps, low, high, color=look["color"], alpha=0.18, linewidth=0)
    for _, curve, trouble in series.members:
        if trouble and len(curve.steps):
            axes.plot(*curve, color=look["color"], linewidth=0.6, alpha=0.7)
            axes.plot(curve.steps[-1], curve.values[-1], _marker(trouble), color=_INK, zorder=3)


def _marker(trouble: str) -> str:
    return ">" if trouble == "running" else "x"


def _legend_entries(every: list[Series], looks: dict[str, dict[str, str]]) -> dict[str, Any]:
    from matplotlib.lines import Line2D

    entries = {}
    for label, look in looks.items():
        own = [series for series in every if series.label == label]
        fewest, *_, most = sorted([len(series.members) for series in own] * 2)
        count = f"{fewest} to {most} runs" if fewest < most else f"{most} run{'s' * (most > 1)}"
        troubles = Series("", "", [member for series in own for member in series.members]).troubles()
        entries[f"{label} ({', '.join(filter(None, [count, troubles]))})"] = Line2D([], [], **look)  # type: ignore[arg-type]
    drawn = (member for series in every for member in series.members if len(member.curve.steps))
    for marker in sorted({_marker(member.trouble) for member in drawn if member.trouble}):
        meaning = "still running" if marker == ">" else "a run's early end"
        entries[meaning] = Line2D([], [], marker=marker, linestyle="", color=_INK)
    return entries
