"""A point with inertia."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_lightning.core import checks

_SECONDS_PER_STEP = 0.2
_KEPT_VELOCITY = 0.7


class PointMass(gymnasium.Env):
    """A point is pushed to the origin. Each step costs its distance from there, divided by √`dimensions`.

    The action is a force. The observation is the place, the velocity, and with `shows_mass` the mass.

    Args:
        dimensions: of the space, in which it starts from -1 to 1 on each axis.
        length: the steps in an episode, which has no other end.
        mass_ratio: each episode has a mass from 1 / `mass_ratio` to `mass_ratio`.
    """

    def __init__(
        self, dimensions: int = 2, length: int = 30, mass_ratio: float = 1.0, shows_mass: bool = False
    ) -> None:
        self._dimensions = checks.count("dimensions", dimensions)
        self._length = checks.count("length", length)
        self._mass_ratio = checks.number("mass_ratio", mass_ratio, 1)
        self._shows_mass = checks.flag("shows_mass", shows_mass)
        self.observation_space = spaces.Box(-np.inf, np.inf, (2 * self._dimensions + self._shows_mass,))
        self.action_space = spaces.Box(-1, 1, (self._dimensions,))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._place = self.np_random.uniform(-1, 1, self._dimensions)
        self._velocity = np.zeros(self._dimensions)
        self._mass, self._step = self._mass_ratio ** self.np_random.uniform(-1, 1), 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._velocity = _KEPT_VELOCITY * self._velocity + _SECONDS_PER_STEP * action / self._mass
        self._place = self._place + _SECONDS_PER_STEP * self._velocity
        self._step += 1
        distance = float(np.square(self._place).mean() ** 0.5)
        return self._observe(), -distance, False, self._step >= self._length, {}

    def _observe(self) -> np.ndarray:
        return np.concatenate(
            [self._place, self._velocity, [self._mass] * self._shows_mass], dtype=np.float32
        )
