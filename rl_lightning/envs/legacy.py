"""Envs written for the old `gym` package, in either of its APIs or half migrated, as Gymnasium envs."""

import inspect
import re
import traceback
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

HALF_MIGRATED = (
    " It, or a wrapper, seems half migrated from the old gym API. A gymnasium.Env has `reset(self, *, "
    "seed=None, options=None)`, which returns (observation, info), and its `step` returns (observation, "
    "reward, terminated, truncated, info). The old API works in a subclass of gym.Env."
)
_OF_THE_OLD_API = re.compile(
    r"reset\(\) got an unexpected keyword argument '(seed|options)'|expected 5, got 4"
)


def modernise(env: Any) -> gymnasium.Env:
    """`env`, adapted if its class, its spaces or its `reset` are those of the old package."""
    if not isinstance(env, gymnasium.Env):
        return LegacyEnv(env)
    if env.unwrapped is env and not _takes(env.reset, "seed"):
        return LegacyEnv(env)
    own = (getattr(env, name, None) for name in ("observation_space", "action_space"))
    return LegacyEnv(env) if any(map(_is_old_space, own)) else env


def refuse_half_migrated(error: Exception) -> None:
    """If it is what a wrapper raises on meeting the old API."""
    *_, last = traceback.extract_tb(error.__traceback__)
    fails_to_unpack = "values to unpack" in str(error) and re.search(r"\.(step|reset)\(", last.line or "")
    if fails_to_unpack or _OF_THE_OLD_API.search(str(error)):
        raise ValueError(f"The env failed with {error!r}.{HALF_MIGRATED}") from error


def _takes(method: Any, name: str) -> bool:
    if not inspect.ismethod(method):
        return True
    parameters = inspect.signature(method).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _is_old_space(space: Any) -> bool:
    return any(kind.__module__.startswith("gym.") for kind in type(space).__mro__)


class LegacyEnv(gymnasium.Env):
    def __init__(self, env: Any) -> None:
        self.legacy = env
        self.observation_space = convert_space(env.observation_space)
        self.action_space = convert_space(env.action_space)
        if isinstance(env, gymnasium.Env):
            self.metadata = env.metadata

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        result = self.legacy.reset() if seed is None else self._seeded_reset(seed)
        return result if self._has_info(result) else (result, {})

    def step(self, action: Any) -> Any:
        result = self.legacy.step(action)
        if len(result) != 4:
            return result
        observation, reward, done, info = result
        is_time_limit = bool(done and info.get("TimeLimit.truncated"))
        return observation, reward, bool(done) and not is_time_limit, is_time_limit, info

    def render(self) -> Any:
        if getattr(self.legacy, "render_mode", None) == "rgb_array":
            return self.legacy.render()
        try:
            return self.legacy.render(mode="rgb_array")
        except TypeError:  # From gym 0.26 on, the mode is an attribute.
            self.legacy.unwrapped.render_mode = "rgb_array"
            return self.legacy.render()

    def close(self) -> None:
        if hasattr(self.legacy, "close"):
            self.legacy.close()

    def _seeded_reset(self, seed: int) -> Any:
        try:
            # Signatures do not tell, since wrappers pass on whatever keywords they get.
            return self.legacy.reset(seed=seed)
        except TypeError as error:
            if "seed" not in str(error):
                raise
        if isinstance(self.legacy, gymnasium.Env):
            self.legacy.unwrapped.np_random = np.random.default_rng(seed)
        if hasattr(self.legacy, "seed"):
            self.legacy.seed(seed)
        return self.legacy.reset()

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        space = self.observation_space
        last = space.spaces[-1] if isinstance(space, spaces.Tuple) and len(space.spaces) == 2 else None
        return not (isinstance(last, spaces.Dict) and set(last.spaces) == set(result[1]))


def convert_space(space: Any) -> Space:
    if isinstance(space, Space):
        return space
    kinds = {kind.__name__ for kind in type(space).__mro__}  # By name: `gym` need not be installed.
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Tuple" in kinds:
        return spaces.Tuple([convert_space(part) for part in space.spaces])
    if "Dict" in kinds:
        return spaces.Dict([(key, convert_space(part)) for key, part in space.spaces.items()])
    return space  # Refused, by name, where the spaces are laid out.
