"""Envs written for the old `gym` package, in either of its APIs, as Gymnasium envs."""

from typing import Any

import gymnasium
from gymnasium import Space, spaces


class LegacyEnv(gymnasium.Env):
    def __init__(self, env: Any) -> None:
        self.legacy = env
        self.observation_space = _convert(env.observation_space)
        self.action_space = _convert(env.action_space)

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
        if hasattr(self.legacy, "seed"):
            self.legacy.seed(seed)
        return self.legacy.reset()

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        space = self.observation_space
        last = space.spaces[-1] if isinstance(space, spaces.Tuple) and len(space.spaces) == 2 else None
        return not (isinstance(last, spaces.Dict) and set(last.spaces) == set(result[1]))


def _convert(space: Any) -> Space:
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
        return spaces.Tuple([_convert(part) for part in space.spaces])
    if "Dict" in kinds:
        return spaces.Dict([(key, _convert(part)) for key, part in space.spaces.items()])
    return space  # Refused, by name, where the spaces are laid out.
