"""Learning curves, drawn for print: colours that the colour-blind can tell apart, and fonts that embed."""

import io
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_lightning.core import checks
from rl_lightning.core.extras import require
from rl_lightning.core.files import replacing
from rl_lightning.results.series import Series
from rl_lightning.results.statistics import estimate, on_one_grid

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = [".pdf", ".png", ".svg"]
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe and Ito's.
_INK = "#222222"
_DASHES = ["-", "--", "-.", ":"]
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#E6E6E6",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "text.parse_math": False,  # A `$` in a label is text.
    "text.usetex": False,
    "pdf.fonttype": 42,  # Many venues refuse the default, Type 3.
}
_PANELS_A_ROW = 3


def style() -> Any:
    return require("matplotlib", "plot", "Plotting").rc_context(_STYLE)


def new_figure(panels: int, legend_rows: int = 0) -> tuple["Figure", list[Any]]:
    """It is no figure of pyplot's, so it needs no display and is never kept alive."""
    from matplotlib.figure import Figure

    class NotebookFigure(Figure):
        def _repr_png_(self) -> bytes:
            self.savefig(picture := io.BytesIO(), format="png", dpi=130)
            return picture.getvalue()

    columns = 2 if panels == 4 else min(panels, _PANELS_A_ROW)
    rows = math.ceil(panels / columns)
    width, height = (5.0, 3.0) if panels == 1 else (3.2 * columns, 2.5 * rows)
    figure = NotebookFigure((width, height + 0.2 * legend_rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]


def label_axes(axes: Any, title: str, quantity: str) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axes.set(title=title, xlabel="Environment steps", ylabel=quantity)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def draw(every: list[Series], quantity: str, title: str | None) -> "Figure":
    envs = list(dict.fromkeys(series.env for series in every))
    labels = list(dict.fromkeys(series.label for series in every))
    looks = {
        label: {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index // len(_COLOURS) % 4]}
        for index, label in enumerate(labels)
    }
    with style():
        entries = _legend_entries(every, looks)
        letters_a_row = 70 if len(envs) == 1 else 45 * min(len(envs), 2 if len(envs) == 4 else _PANELS_A_ROW)
        columns = max(min(letters_a_row // (max(map(len, entries)) + 8), len(entries)), 1)
        figure, panels = new_figure(len(envs), math.ceil(len(entries) / columns))
        for series in every:
            _draw_series(panels[envs.index(series.env)], series, looks[series.label])
        for env, axes in zip(envs, panels, strict=True):
            label_axes(axes, env, quantity if axes.get_subplotspec().is_first_col() else "")
        if title:
            (panels[0].set_title if len(envs) == 1 else figure.suptitle)(title)
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns)
    return figure


def draw_returns(points: dict[str, dict[int, float]], title: str, end: int | None) -> "Figure":
    """Of one run that is under way. `points` has each metric's values by env step."""
    with style():
        figure, (axes,) = new_figure(1)
        for index, (name, values) in enumerate(sorted(points.items(), reverse=True)):
            marker = "." if len(values) < 50 else None
            axes.plot(
                list(values),
                list(values.values()),
                marker=marker,
                color=_COLOURS[index % len(_COLOURS)],
                label=name,
            )
        label_axes(axes, title, "Return")
        axes.set_xlim(right=max(end or 0, axes.get_xlim()[1]))
        axes.legend()
    return figure


def save(figure: "Figure", path: str | os.PathLike[str]) -> None:
    path = Path(path).expanduser()
    kind = checks.choice("A figure's suffix", path.suffix.lower(), SUFFIXES)
    with style(), replacing(path) as partial:
        figure.savefig(partial, format=kind[1:], dpi=200, bbox_inches="tight")


def _draw_series(axes: Any, series: Series, look: dict[str, str]) -> None:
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
