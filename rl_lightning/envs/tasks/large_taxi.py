"""Taxi on a finer map, where driving at random delivers nobody, and a planner for it."""

from collections import deque
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_lightning.core import checks
from rl_lightning.envs.macro_steps import MacroSteps

Cell = tuple[int, int]

_MOVES = ((1, 0), (-1, 0), (0, 1), (0, -1))
_PICK_UP, _DROP_OFF = 4, 5
_IN_TAXI = 4
_WALLED_TO_THE_EAST = {(0, 1), (1, 1), (3, 0), (4, 0), (3, 2), (4, 2)}


class LargeTaxi(gymnasium.Env):
    """Dietterich's (2000) map, with the actions, rewards and `info["action_mask"]` of Gymnasium's Taxi.

    The observation is the taxi's row and column, the passenger's stand or 4 if on board, and the destination.

    Args:
        scale: each of the 5 x 5 cells is split into this many a side. An episode lasts up to 100 times as
            many steps.
    """

    def __init__(self, scale: int = 4) -> None:
        self._scale = scale = checks.count("scale", scale)
        self.size = size = 5 * scale
        self.stands = [(0, 0), (0, size - 1), (size - 1, 0), (size - 1, 3 * scale)]
        self.neighbours = {
            cell: [self._moved(cell, move) for move in _MOVES] for cell in np.ndindex(size, size)
        }
        self.observation_space = spaces.MultiDiscrete([size, size, 5, 4])
        self.action_space = spaces.Discrete(6)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._cell = divmod(int(self.np_random.integers(self.size**2)), self.size)
        self._passenger, self._destination = self.np_random.permutation(4)[:2].tolist()
        self._step = 0
        return self._observe()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._step, reward = self._step + 1, -1.0
        if action < _PICK_UP:
            self._cell = self.neighbours[self._cell][action]
        elif not self._allowed()[action]:
            reward = -10.0
        else:
            self._passenger = _IN_TAXI if action == _PICK_UP else self.stands.index(self._cell)
        is_delivered = self._passenger == self._destination
        is_late = not is_delivered and self._step >= 100 * self._scale
        observation, info = self._observe()
        return observation, 20.0 if is_delivered else reward, is_delivered, is_late, info

    def _moved(self, cell: Cell, move: Cell) -> Cell:
        row, column = cell[0] + move[0], cell[1] + move[1]
        west, east = sorted((cell[1] // self._scale, column // self._scale))
        is_walled = west != east and (row // self._scale, west) in _WALLED_TO_THE_EAST
        return (row, column) if 0 <= row < self.size and 0 <= column < self.size and not is_walled else cell

    def _allowed(self) -> list[bool]:
        cell, is_on_board = self._cell, self._passenger == _IN_TAXI
        moves = [reached != cell for reached in self.neighbours[cell]]
        return [
            *moves,
            not is_on_board and cell == self.stands[self._passenger],
            is_on_board and cell in self.stands,
        ]

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        observation = np.array([*self._cell, self._passenger, self._destination])
        return observation, {"action_mask": np.array(self._allowed(), np.int8)}


def planned(scale: int = 4) -> MacroSteps:
    """A subgoal is whether to pick up or drop off, and a point on the map, for its nearest stand."""
    taxi = LargeTaxi(scale)
    routes = [_routes_to(stand, taxi.neighbours) for stand in taxi.stands]

    def plan(env: gymnasium.Env, observation: np.ndarray, subgoal: Any) -> list[int]:
        (serves,), point = subgoal
        row, column, passenger, _ = observation.tolist()
        route = routes[np.square(taxi.stands - point).sum(1).argmin()][row, column]
        if serves:
            return [*route, _DROP_OFF if passenger == _IN_TAXI else _PICK_UP]
        return route or [taxi.neighbours[row, column].index((row, column))]  # Into the wall.

    return MacroSteps(taxi, plan, spaces.Tuple([spaces.MultiBinary(1), spaces.Box(0, taxi.size - 1, (2,))]))


def _routes_to(goal: Cell, neighbours: dict[Cell, list[Cell]]) -> dict[Cell, list[int]]:
    """A shortest one from every cell, by breadth-first search."""
    routes: dict[Cell, list[int]] = {goal: []}
    queue = deque(routes)
    while queue:
        for cell in neighbours[nearer := queue.popleft()]:
            if cell not in routes:
                routes[cell] = [neighbours[cell].index(nearer), *routes[nearer]]
                queue.append(cell)
    return routes
