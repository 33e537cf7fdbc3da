"""Random mazes, seen through a small window."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_lightning.core import checks

MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
"""Up, right, down and left, as changes of row and column."""


class Maze(gymnasium.Env):
    """Each episode has new walls, which wrap round at the edges. The agent sees the cells around it.

    An action is one of `MOVES`, and does nothing if a wall is in the way. A cell pays 1 when it is first
    entered. What is out of view can be known only by remembering it. `info["place"]` is the row and column.

    Args:
        size: the cells along a side of the maze.
        view: those along a side of the observation, which is true at walls. It must be odd.
        walls: the chance that a cell is a wall.
        length: the steps in an episode.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(
        self,
        size: int = 15,
        view: int = 5,
        walls: float = 0.3,
        length: int = 32,
        render_mode: str | None = None,
    ) -> None:
        if checks.count("view", view, 3) % 2 == 0:
            raise ValueError(f"view must be odd, so that the agent is at its centre, not {view}.")
        self.observation_space = spaces.Box(0, 1, (view, view), bool)
        self.action_space = spaces.Discrete(len(MOVES))
        self.render_mode = render_mode
        self._size = checks.count("size", size, view)
        self._offsets = np.arange(view) - view // 2
        self._density = checks.number("walls", walls, 0, 1)
        self._length = checks.count("length", length)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._walls = self.np_random.random((self._size, self._size)) < self._density
        self._place = (self._size // 2, self._size // 2)
        self._walls[self._place] = False
        self._entered, self._step = {self._place}, 0
        return self._observe(), {"place": self._place}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        (row, column), (down, across) = self._place, MOVES[action]
        wanted = ((row + down) % self._size, (column + across) % self._size)
        if not self._walls[wanted]:
            self._place = wanted
        reward = float(self._place not in self._entered)
        self._entered.add(self._place)
        self._step += 1
        return self._observe(), reward, False, self._step >= self._length, {"place": self._place}

    def render(self) -> Any:
        picture = np.where(self._walls[..., None], 40, np.full(3, 235)).astype(np.uint8)
        picture[self._place] = (220, 50, 50)
        return picture.repeat(8, 0).repeat(8, 1)

    def _observe(self) -> np.ndarray:
        rows, columns = (self._offsets + centre for centre in self._place)
        return self._walls.take(rows, 0, mode="wrap").take(columns, 1, mode="wrap")
