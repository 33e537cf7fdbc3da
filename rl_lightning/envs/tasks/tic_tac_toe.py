"""Tic-tac-toe, for self-play or against a fixed opponent."""

import functools
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_lightning.core import checks

# A player's marks are a number, with bit N for cell N.
_LINES = (0o007, 0o070, 0o700, 0o111, 0o222, 0o444, 0o421, 0o124)
_HAS_LINE = [any(marks & line == line for line in _LINES) for marks in range(512)]
_CELLS = np.array([[marks >> cell & 1 for cell in range(9)] for marks in range(512)], np.int8)
_FULL = 0o777


@functools.cache
def move_values(own: int, other: int) -> dict[int, int]:
    """For each free cell, how taking it ends with best play: 1 for a win, 0 for a draw and -1 for a loss."""
    after = {cell: own | 1 << cell for cell in range(9) if not (own | other) >> cell & 1}
    return {
        cell: 1 if _HAS_LINE[marks] else -max(move_values(other, marks).values(), default=0)
        for cell, marks in after.items()
    }


class TicTacToe(gymnasium.Env):
    """The observation is 3 x 3 x 2: the marks of the player to move, and the other's. A win pays 1.

    `info["action_mask"]` has the free cells.

    Args:
        opponent: None for self-play, in which each step is the next player's. With "random" or "perfect" the
            env moves for the other side, which starts half of the games, and a loss pays -1.
        random_moves: a game opens with up to this many, from 0 to 4, so that self-play meets every position.
    """

    def __init__(
        self, opponent: str | None = None, random_moves: int = 0, render_mode: str | None = None
    ) -> None:
        self.observation_space = spaces.Box(0, 1, (3, 3, 2), np.float32)
        self.action_space = spaces.Discrete(9)
        self._opponent = checks.choice("opponent", opponent, [None, "random", "perfect"])
        self._random_moves = checks.choice("random_moves", random_moves, range(5))
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 2, "players": 1 if opponent else 2}
        self.render_mode = render_mode
        self._own = self._other = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._own = self._other = 0
        for _ in range(self.np_random.integers(self._random_moves + 1)):
            self._move(self._choose("random"))
        if self._opponent and self.np_random.integers(2) and not self._may_end():
            self._move(self._choose(self._opponent))
        return self._observe()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if (self._own | self._other) >> action & 1:
            raise ValueError(f"Cell {action} is taken. Choose among those of info['action_mask'].")
        reward, is_over = self._move(int(action))
        if self._opponent and not is_over:
            loss, is_over = self._move(self._choose(self._opponent))
            reward -= loss
        observation, info = self._observe()
        return observation, reward, is_over, False, info

    def render(self) -> Any:
        """The starter's marks are red and the other's blue."""
        marks = sorted((self._own, self._other), key=int.bit_count, reverse=True)
        cells = np.full((9, 32, 32, 3), 255, np.uint8)
        for each, colour in zip(marks, [(220, 50, 50), (50, 90, 220)], strict=True):
            cells[_CELLS[each] > 0, 5:-5, 5:-5] = colour
        cells[:, [0, -1]] = cells[:, :, [0, -1]] = 0
        return cells.reshape(3, 3, 32, 32, 3).swapaxes(1, 2).reshape(96, 96, 3)

    def _move(self, cell: int) -> tuple[float, bool]:
        self._own, self._other = self._other, self._own | 1 << cell
        return float(_HAS_LINE[self._other]), _HAS_LINE[self._other] or self._own | self._other == _FULL

    def _may_end(self) -> bool:
        """Whether the next move could be a win."""
        return self._own.bit_count() >= 2

    def _choose(self, manner: str) -> int:
        values = move_values(self._own, self._other)
        least = max(values.values()) if manner == "perfect" else -1
        cells = [cell for cell, value in values.items() if value >= least]
        return cells[self.np_random.integers(len(cells))]

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        board = _CELLS[[self._own, self._other]].T.reshape(3, 3, 2).astype(np.float32)
        return board, {"action_mask": _CELLS[_FULL ^ (self._own | self._other)].copy()}
