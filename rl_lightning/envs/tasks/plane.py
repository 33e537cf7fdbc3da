"""A point that is steered about a square, for skills, constraints and meta-learning."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_lightning.core import checks

_SPEED = 0.1
_TASKS = 50


class Plane(gymnasium.Env):
    """A point starts at the centre of a square from -1 to 1, and earns nothing.

    The observation is its place, and the action a velocity, of up to 0.1 a step in any direction.

    Args:
        length: the steps in an episode, which has no other end.
    """

    def __init__(self, length: int = 20) -> None:
        self.observation_space, self.action_space = spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (2,))
        self._length = checks.count("length", length)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._place, self._step = self._start(), 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        push = complex(*action)
        place = self._place + _SPEED * self._steer(push / max(abs(push), 1))
        self._place = complex(min(max(place.real, -1), 1), min(max(place.imag, -1), 1))
        self._step += 1
        reward, info = self._judge()
        return self._observe(), reward, False, self._step >= self._length, info

    def _start(self) -> complex:
        return 0j

    def _steer(self, push: complex) -> complex:
        return push

    def _judge(self) -> tuple[float, dict[str, Any]]:
        return 0.0, {}

    def _observe(self) -> np.ndarray:
        return np.array([self._place.real, self._place.imag], np.float32)


class Hazard(Plane):
    """Each step pays minus the distance to a goal. The straight way crosses a disc: 8 steps of `cost` 1."""

    def __init__(self, length: int = 30) -> None:
        super().__init__(length)

    def _start(self) -> complex:
        return complex(-0.7, self.np_random.uniform(-0.1, 0.1))

    def _judge(self) -> tuple[float, dict[str, Any]]:
        return -abs(self._place - 0.7), {"cost": float(abs(self._place) < 0.4)}


class Cross(Plane):
    """Four corridors of half-width 0.125 meet at the start.

    The reward is a target's log-density, up to a constant: 0 in the outer half of each, and -3 elsewhere.
    """

    def __init__(self, length: int = 40) -> None:
        super().__init__(length)

    def _steer(self, push: complex) -> complex:
        for tried in (push, complex(push.real), 1j * push.imag):  # It slides along a wall.
            place = self._place + _SPEED * tried
            if min(abs(place.real), abs(place.imag)) < 0.125:
                return tried
        return 0j

    def _judge(self) -> tuple[float, dict[str, Any]]:
        return -3.0 * (max(abs(self._place.real), abs(self._place.imag)) < 0.5), {}


class HiddenGoal(Plane):
    """Each step pays minus the distance to an unseen goal. A task is a goal, 0.8 from the start."""

    def __init__(self, length: int = 20) -> None:
        super().__init__(length)
        angles = np.random.default_rng(0).permutation(_TASKS) * (2 * np.pi / _TASKS)
        self.tasks = (0.8 * np.c_[np.cos(angles), np.sin(angles)]).tolist()
        self.set_task(self.tasks[0])

    def set_task(self, task: list[float]) -> None:
        self._goal = complex(*task)

    def _judge(self) -> tuple[float, dict[str, Any]]:
        return -abs(self._place - self._goal), {}


class ActionSign(Plane):
    """Each step pays minus the distance to the centre, from a random start. A task is a gain on the action,
    from 0.7 to 1 in size, of which every other one is negative."""

    def __init__(self, length: int = 20) -> None:
        super().__init__(length)
        self.tasks = (np.random.default_rng(0).uniform(0.7, 1, _TASKS) * np.resize([1, -1], _TASKS)).tolist()
        self.set_task(self.tasks[0])

    def set_task(self, task: float) -> None:
        self._gain = float(task)

    def _start(self) -> complex:
        return complex(*self.np_random.uniform(-0.6, 0.6, 2))

    def _steer(self, push: complex) -> complex:
        return self._gain * push

    def _judge(self) -> tuple[float, dict[str, Any]]:
        return -abs(self._place), {}
