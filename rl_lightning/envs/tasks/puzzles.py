"""Small discrete tasks, each of which defeats a plain agent in its own way."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_lightning.core import checks
from rl_lightning.envs.tasks.maze import MOVES

Transition = tuple[Any, float, bool, bool, dict[str, Any]]


class Lock(gymnasium.Env):
    """In each state one action leads on, and the other ends the episode. Only the last step pays, 1."""

    def __init__(self, states: int = 40) -> None:
        self._code = np.random.default_rng(0).integers(2, size=checks.count("states", states)).tolist()
        self.observation_space, self.action_space = spaces.Discrete(len(self._code)), spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self._state = 0
        return 0, {}

    def step(self, action: int) -> Transition:
        is_right = action == self._code[self._state]
        self._state += 1
        if is_right and self._state < len(self._code):
            return self._state, 0.0, False, False, {}
        return 0, float(is_right), True, False, {}


class FourRooms(gymnasium.Env):
    """Sutton, Precup and Singh's (1999) 104 cells. Reaching the eastern doorway pays 1, and ends the episode.

    An episode starts in a random cell, and lasts up to 100 steps.

    Args:
        slip: the chance that a move is replaced by a random one.
    """

    def __init__(self, slip: float = 0.2) -> None:
        is_free = np.zeros((13, 13), bool)
        is_free[1:-1, 1:-1] = True
        is_free[:, 6] = is_free[6, :6] = is_free[7, 6:] = False
        is_free[[3, 10, 6, 7], [6, 6, 2, 9]] = True
        cells = {(row, column): number for number, (row, column) in enumerate(np.argwhere(is_free).tolist())}
        self._next = [
            [cells.get((row + down, column + across), number) for down, across in MOVES]
            for (row, column), number in cells.items()
        ]
        self._goal, self._slip = cells[7, 9], checks.number("slip", slip, 0, 1)
        self.observation_space, self.action_space = spaces.Discrete(len(cells)), spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self._cell = (self._goal + int(self.np_random.integers(1, len(self._next)))) % len(self._next)
        self._step = 0
        return self._cell, {}

    def step(self, action: int) -> Transition:
        if self.np_random.random() < self._slip:
            action = int(self.np_random.integers(len(MOVES)))
        self._cell, self._step = self._next[self._cell][action], self._step + 1
        is_there = self._cell == self._goal
        return self._cell, float(is_there), is_there, not is_there and self._step >= 100, {}


class Features(gymnasium.Env):
    """Each of 10 steps shows four new random signs, and pays 1 for naming that of feature 2."""

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Box(-1, 1, (4,)), spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._step = 0
        return self._draw(), {}

    def step(self, action: int) -> Transition:
        reward, self._step = float(action == (self._signs[2] > 0)), self._step + 1
        return self._draw(), reward, self._step >= 10, False, {}

    def _draw(self) -> np.ndarray:
        self._signs = np.sign(self.np_random.random(4, np.float32) - 0.5)
        return self._signs.copy()


class Opponent(gymnasium.Env):
    """Rock, paper, scissors against one of three hidden types, which `info["label"]` names.

    The observation is its last move, or 3 at the start. It plays its type in the first 3 rounds, and then any
    move. Only the last counts, 1 for a win and -1 for a loss, and there 60% of its moves are its type.
    """

    def __init__(self, rounds: int = 16) -> None:
        self._rounds = checks.count("rounds", rounds, 4)
        self.observation_space, self.action_space = spaces.Discrete(4), spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self._type, self._step = int(self.np_random.integers(3)), 0
        return 3, {}

    def step(self, action: int) -> Transition:
        self._step += 1
        is_over = self._step >= self._rounds
        is_true = self._step <= 3 or (is_over and self.np_random.random() < 0.4)
        move = self._type if is_true else int(self.np_random.integers(3))
        return move, float(is_over * ((action - move + 1) % 3 - 1)), is_over, False, {"label": self._type}
