"""MiniGrid, whose observations have a text, and codes that would pass for a picture's bytes."""

import itertools
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_lightning.envs.unwrapping import AnyEnv

# A cell's kind of object, colour, and state. In a view of the whole grid, the agent's state is its direction.
_CODES = (11, 6, 4)


def adopt_minigrid(env: AnyEnv) -> AnyEnv:
    """Any env but one that still shows MiniGrid's text, after the user's wrappers, is left as it is."""
    space = getattr(env, "observation_space", None)
    if isinstance(env, gymnasium.Env) and isinstance(space, spaces.Dict):
        kind = type(space.spaces.get("mission"))
        if (kind.__module__, kind.__name__) == ("minigrid.core.mission", "MissionSpace"):
            return Categories(env)
    return env


class Categories(gymnasium.ObservationWrapper):
    """The `image`'s codes as discrete values, and the `mission` as the choice made for each of its blanks.

    A mission that has no blanks is left out.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        parts: dict[str, Any] = dict(env.observation_space.spaces)  # type: ignore[attr-defined]
        mission = parts.pop("mission")
        self._choices: dict[str, np.ndarray] = {}
        if blanks := mission.ordered_placeholders:
            parts["mission"] = spaces.MultiDiscrete([len(words) for words in blanks])
            for filling in itertools.product(*map(enumerate, blanks)):
                places, words = zip(*filling, strict=True)
                self._choices[mission.mission_func(*words)] = np.array(places)
        if _has_codes(parts.get("image"), env.unwrapped):
            options: Any = np.full(parts["image"].shape, _CODES)
            parts["image"] = spaces.MultiDiscrete(options, np.uint8)
        self.observation_space = spaces.Dict(parts)

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        parts = dict(observation)
        mission = parts.pop("mission")
        if not self._choices:
            return parts
        if mission not in self._choices:
            raise ValueError(
                f"The mission {mission!r} is none that the env's MissionSpace lists. Add its words there, or "
                "pass a wrapper that encodes or drops it, such as minigrid.wrappers.ImgObsWrapper."
            )
        return parts | {"mission": self._choices[mission].copy()}


def _has_codes(image: Any, grid: Any) -> bool:
    """Whether it is the agent's view or the whole grid, and not something else that a wrapper has made."""
    shapes = (grid.agent_view_size, grid.agent_view_size, 3), (grid.width, grid.height, 3)
    return isinstance(image, spaces.Box) and image.shape in shapes and image.high.max() == 255
