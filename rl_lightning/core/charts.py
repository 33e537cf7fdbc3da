"""Figures for print: colours that the colour-blind can tell apart, and fonts that embed."""

import io
import math
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_lightning.core import checks
from rl_lightning.core.extras import require
from rl_lightning.core.files import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SUFFIXES = [".pdf", ".png", ".svg"]
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe and Ito's.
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
PANELS_A_ROW = 3


def style() -> AbstractContextManager[None]:
    return require("matplotlib", "plot", "Plotting").rc_context(_STYLE)


def new_figure(panels: int, legend_rows: int = 0) -> tuple["Figure", list["Axes"]]:
    """It is no figure of pyplot's, so it needs no display and is never kept alive."""
    from matplotlib.figure import Figure

    class NotebookFigure(Figure):
        def _repr_png_(self) -> bytes:
            self.savefig(picture := io.BytesIO(), format="png", dpi=130)
            return picture.getvalue()

    columns = 2 if panels == 4 else min(panels, PANELS_A_ROW)
    rows = math.ceil(panels / columns)
    width, height = (5.0, 3.0) if panels == 1 else (3.2 * columns, 2.5 * rows)
    figure = NotebookFigure((width, height + 0.2 * legend_rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]


def label_axes(axes: "Axes", title: str, quantity: str) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axes.set(title=title, xlabel="Environment steps", ylabel=quantity)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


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
                color=COLOURS[index % len(COLOURS)],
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
