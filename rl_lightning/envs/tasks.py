"""Tiny tasks that make one property of an algorithm or a sampler visible."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Transition = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class Counter(gymnasium.Env):
    """Observes (env, episode, step) and pays 1 a step, so that every stored row says where it came from.

    Args:
        length: the steps in an episode.
        label: the first number observed. By default it is drawn from the env's seed.
        time_limit: whether episodes are truncated rather than terminated.
    """

    def __init__(self, length: int = 5, label: int | None = None, time_limit: bool = False) -> None:
        self.observation_space = spaces.Box(0, np.inf, (3,), np.float32)
        self.action_space = spaces.Discrete(2)
        self._length = length
        self._label = label
        self._time_limit = time_limit
        self._episode = -1
        self._step = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if self._label is None:
            self._label = int(self.np_random.integers(2**24))  # Exact in float32.
        self._episode += 1
        self._step = 0
        return self._observe(), {}

    def step(self, action: int) -> Transition:
        self._step += 1
        is_over = self._step >= self._length
        return self._observe(), 1.0, is_over and not self._time_limit, is_over and self._time_limit, {}

    def _observe(self) -> np.ndarray:
        return np.array([self._label, self._episode, self._step], np.float32)


class Recall(gymnasium.Env):
    """A cue at step 0 names the action that is rewarded at step `delay`. Without memory the return is 0.5.

    The observation is the cue (-1 or 1 at step 0, then 0) and a flag that is set at the rewarded step.
    With several delays, each pays an equal share of 1, and `info["recalled_at_STEP"]` says how it went.
    """

    def __init__(self, delay: int | Sequence[int] = 8) -> None:
        self.observation_space = spaces.Box(-1, 1, (2,), np.float32)
        self.action_space = spaces.Discrete(2)
        self._delays = set(delay) if isinstance(delay, Sequence) else {delay}
        self._cue = 0
        self._step = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue = int(self.np_random.integers(2))
        self._step = 0
        return self._observe(), {}

    def step(self, action: int) -> Transition:
        is_asked, is_right = self._step in self._delays, bool(action == self._cue)
        info = {f"recalled_at_{self._step}": is_right} if is_asked and len(self._delays) > 1 else {}
        self._step += 1
        reward = (is_asked and is_right) / len(self._delays)
        return self._observe(), reward, self._step > max(self._delays), False, info

    def _observe(self) -> np.ndarray:
        return np.array([(2 * self._cue - 1) * (self._step == 0), self._step in self._delays], np.float32)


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
