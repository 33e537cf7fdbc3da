"""Tasks that show where a step came from, and what a policy remembers."""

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


def blind_cart_pole(render_mode: str | None = None) -> gymnasium.Env:
    """CartPole-v1 that shows the cart's place and the pole's angle, and not their velocities."""
    env: Any = gymnasium.make("CartPole-v1", render_mode=render_mode, disable_env_checker=True)
    shown = spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen[::2], shown)
