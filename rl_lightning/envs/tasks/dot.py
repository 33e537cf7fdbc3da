"""A grid world seen as pixels."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_lightning.core import checks
from rl_lightning.envs.tasks.maze import MOVES

_CELLS, _CELL_PIXELS = 6, 4
_RED, _GREEN = 0, 1


class Dot(gymnasium.Env):
    """A red dot is to reach a green goal on a grid of 6 x 6 cells, and stay there. Each step there pays 1.

    The observation is 24 x 24 x 3 bytes. An action is up, right, down, left or stay. Dot and goal start in
    random cells. With 24 steps, the best mean return is 21.1, and a random policy's is 0.67.

    Args:
        length: the steps in an episode, which has no other end.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, length: int = 24, render_mode: str | None = None) -> None:
        side = _CELLS * _CELL_PIXELS
        self.observation_space = spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.action_space = spaces.Discrete(len(MOVES) + 1)
        self.render_mode = render_mode
        self._length = checks.count("length", length)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._place, self._goal = map(tuple, self.np_random.integers(_CELLS, size=(2, 2)).tolist())
        self._step = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        moved = zip(self._place, (*MOVES, (0, 0))[action], strict=True)
        self._place = tuple(min(max(at + change, 0), _CELLS - 1) for at, change in moved)
        self._step += 1
        return self._observe(), float(self._place == self._goal), False, self._step >= self._length, {}

    def render(self) -> Any:
        return self._observe().repeat(8, 0).repeat(8, 1)

    def _observe(self) -> np.ndarray:
        cells = np.zeros((_CELLS, _CELLS, 3), np.uint8)
        cells[(*self._place, _RED)] = cells[(*self._goal, _GREEN)] = 255
        return cells.repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)
