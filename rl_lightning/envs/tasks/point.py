"""A point mass on a plane."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Point(gymnasium.Env):
    """A point on a plane is to reach a goal and stay there. Each step away from it costs 1.

    The action is a velocity. Episodes have a time limit and no other end, and `info["is_success"]` says
    whether the point is at the goal. Moving at random almost never finds it.

    Args:
        length: the steps in an episode.
        radius: how near counts as there, in a square from -1 to 1.
        speed: the most that a step moves along each axis.
    """

    def __init__(self, length: int = 50, radius: float = 0.05, speed: float = 0.1) -> None:
        place = spaces.Box(-1, 1, (2,), np.float32)
        self.observation_space = spaces.Dict(observation=place, achieved_goal=place, desired_goal=place)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)
        self._length = length
        self._radius = radius
        self._speed = speed

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        super().reset(seed=seed)
        self._place, self._goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        self._step = 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        self._place = (self._place + self._speed * action).clip(-1, 1).astype(np.float32)
        self._step += 1
        reward = float(self.compute_reward(self._place, self._goal, {}))
        return self._observe(), reward, False, self._step >= self._length, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        """For one pair of goals or a batch."""
        return (np.square(achieved_goal - desired_goal).sum(-1) < self._radius**2) - np.float32(1)

    def _observe(self) -> dict[str, np.ndarray]:
        place = self._place
        return {"observation": place.copy(), "achieved_goal": place.copy(), "desired_goal": self._goal.copy()}
