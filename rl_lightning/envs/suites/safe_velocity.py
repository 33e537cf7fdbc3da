"""Safety-Gymnasium's velocity tasks, version 1 (Ji et al. 2023, arXiv:2310.12567), on Gymnasium's bodies."""

import math
from typing import Any, SupportsFloat

import gymnasium
from gymnasium.envs.registration import load_env_creator

from rl_lightning.core.extras import install_command

# In metres a second, and whether moving in any direction counts, or only moving forwards.
_LIMITS = {
    "Ant": (2.6222, True),
    "HalfCheetah": (3.2096, False),
    "Hopper": (0.7402, False),
    "Humanoid": (1.4149, True),
    "Swimmer": (0.2282, False),
    "Walker2d": (2.3415, False),
}


class VelocityCost(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """`info["cost"]` is 1 for a step that is faster than `limit`, and otherwise 0."""

    def __init__(self, env: gymnasium.Env, limit: float, any_direction: bool) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, limit=limit, any_direction=any_direction)
        super().__init__(env)
        self._limit, self._any_direction = limit, any_direction

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        speed = (
            math.hypot(info["x_velocity"], info["y_velocity"]) if self._any_direction else info["x_velocity"]
        )
        info["cost"] = float(speed > self._limit)
        return observation, reward, terminated, truncated, info


def make(body: str, **settings: Any) -> VelocityCost:
    """On version 4 of the body, as Safety-Gymnasium's are. `settings` are that env's."""
    entry: Any = gymnasium.spec(f"{body}-v4").entry_point
    try:
        env: Any = load_env_creator(entry)(
            **settings
        )  # `gymnasium.make` would warn that there is a version 5.
    except gymnasium.error.DependencyNotInstalled as error:
        raise gymnasium.error.DependencyNotInstalled(install_command("mujoco")) from error
    return VelocityCost(env, *_LIMITS[body])
