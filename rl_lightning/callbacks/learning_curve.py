"""A run's returns, drawn while it trains."""

import math
import time
from pathlib import Path
from typing import Any

from rl_lightning.callbacks import notebook_output
from rl_lightning.core import charts, checks
from rl_lightning.training.lightning.checkpoints import run_directory
from rl_lightning.training.lightning_package import Trainer, pl
from rl_lightning.training.module import RLModule

_MOST_SHARE = 0.05  # Of the run's time, for drawing.


class LearningCurve(pl.Callback):
    """Draws the training and evaluation returns: live in a notebook's cell, and elsewhere into a file.

    Args:
        path: a .png, .pdf or .svg file to keep up to date. None is no file in a notebook, and elsewhere
            `curve.png` in the Trainer's log folder.
    """

    def __init__(self, *, path: str | Path | None = None) -> None:
        charts.style()  # Without matplotlib, it fails now.
        if path is not None:
            checks.choice("A figure's suffix", Path(path).suffix.lower(), charts.SUFFIXES)
        self.path = path
        self._points: dict[str, dict[int, float]] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"points": self._points}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._points = state_dict["points"]

    def on_train_start(self, trainer: Trainer, module: RLModule) -> None:
        default = run_directory(trainer) / "curve.png"
        self._file = self.path or (None if notebook_output.is_in_notebook() else default)
        self._points = self._points if module.env_steps else {}
        self._cell = notebook_output.CellOutput()
        self._next_drawing = -math.inf
        self._is_stale = False

    def on_metrics(self, metrics: dict[str, float], env_steps: int) -> None:
        for name, value in metrics.items():
            if name.startswith(("train/", "eval/")) and name.endswith("/return") and "/info/" not in name:
                self._points.setdefault(name, {})[env_steps] = value
                self._is_stale = True

    def on_train_batch_start(self, trainer: Trainer, module: RLModule, *_: Any) -> None:
        if time.monotonic() > self._next_drawing:
            self._draw(module)

    def on_train_end(self, trainer: Trainer, module: RLModule) -> None:
        self._draw(module)

    def _draw(self, module: RLModule) -> None:
        if not self._is_stale:
            return
        started, plan = time.monotonic(), module.source.plan
        figure = charts.draw_returns(self._points, (plan.task or {}).get("env") or "", plan.horizon)
        if self._file is not None:
            charts.save(figure, self._file)
        with charts.style():
            self._cell.show(figure)
        self._is_stale = False
        self._next_drawing = started + (time.monotonic() - started) / _MOST_SHARE
