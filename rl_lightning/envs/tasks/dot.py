"""A grid world seen as pixels."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_lightning.core import checks
from rl_lightning.envs.tasks.maze import MOVES

_CELLS, _CELL_PIXELS = 6, 4
_DEFAULT_GOAL = (2, 3)
_BRIGHTEST_BACKGROUND = 127
_MOVES = (*MOVES, (0, 0))


class Dot(gymnasium.Env):
    """A red dot is to reach a green goal on a grid of 6 x 6 cells, and stay there. Each step there pays 1.

    The observation is 24 x 24 x 3 bytes. An action is up, right, down, left or stay. The dot starts in a
    random cell. With 24 steps, the best mean return is 22.0, and a random policy's is 0.67. `info` holds the
    dot's `place`, its `velocity` and the `background`.

    Args:
        length: the steps in an episode, which has no other end.
        random_goal: each episode has the goal in another cell.
        distractors: squares in mixes of green and blue, drawn anywhere anew at each step.
        random_background: each episode has another dark colour in place of black.
        drifts: the dot ignores actions. It keeps one of their moves for an episode, and wraps round.
        wraps: leaving the grid on one side enters it on the other.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(
        self,
        length: int = 24,
        random_goal: bool = False,
        distractors: int = 0,
        random_background: bool = False,
        drifts: bool = False,
        wraps: bool = False,
        render_mode: str | None = None,
    ) -> None:
        side = _CELLS * _CELL_PIXELS
        self.observation_space = spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.action_space = spaces.Discrete(len(_MOVES))
        self.render_mode = render_mode
        self._length = checks.count("length", length)
        self._random_goal = checks.flag("random_goal", random_goal)
        self._distractors = checks.count("distractors", distractors, 0)
        self._random_background = checks.flag("random_background", random_background)
        self._drifts = checks.flag("drifts", drifts)
        self._wraps = checks.flag("wraps", wraps) or self._drifts

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._place, goal = map(tuple, self.np_random.integers(_CELLS, size=(2, 2)).tolist())
        self._goal = goal if self._random_goal else _DEFAULT_GOAL
        self._velocity = MOVES[self.np_random.integers(len(MOVES))] if self._drifts else (0, 0)
        self._background = self.np_random.integers(
            1 + _BRIGHTEST_BACKGROUND * self._random_background, size=3
        )
        self._step = 0
        return self._observe()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        moved = map(sum, zip(self._place, self._velocity if self._drifts else _MOVES[action], strict=True))
        self._place = tuple(at % _CELLS if self._wraps else min(max(at, 0), _CELLS - 1) for at in moved)
        self._step += 1
        picture, info = self._observe()
        return picture, float(self._place == self._goal), False, self._step >= self._length, info

    def render(self) -> Any:
        return self._picture.repeat(8, 0).repeat(8, 1)

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        cells = np.empty((_CELLS, _CELLS, 3), np.uint8)
        cells[:] = self._background
        if self._distractors:
            drawn = self.np_random.random((self._distractors, 4))
            rows, columns = (_CELLS * drawn[:, :2].T).astype(int)
            cells[rows, columns, 1:] = 128 + 128 * drawn[:, 2:]
        cells[self._goal], cells[self._place] = (0, 255, 0), (255, 255 * (self._place == self._goal), 0)
        self._picture = cells.repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)
        info = {"place": self._place, "velocity": self._velocity, "background": self._background.copy()}
        return self._picture.copy(), info
