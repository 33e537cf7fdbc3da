"""Refusals of spaces that an algorithm cannot handle."""

from gymnasium import spaces

from rl_lightning.core.actions import is_bounded
from rl_lightning.core.specs import Spec
from rl_lightning.nn.encoders import is_image
from rl_lightning.nn.maps import Grid, is_grid


def require_discrete(module: object, spec: Spec) -> None:
    if not isinstance(spec.action_space, spaces.Discrete):
        raise ValueError(
            f"{type(module).__name__} needs a Discrete action space, but the env has {spec.action_space}. "
            "SACModule and TD3Module take a Box, and PPOModule takes any space."
        )


def require_bounded_box(module: object, spec: Spec) -> None:
    for leaf in spec.actions.leaves:
        if not leaf.is_box:
            raise ValueError(
                f"{type(module).__name__} needs Box actions, but the env's {leaf.label} is {leaf.space}. "
                "DQNModule takes a Discrete space, and PPOModule takes any."
            )
    require_bounds(module, spec)


def require_bounds(module: object, spec: Spec) -> None:
    for leaf in spec.actions.leaves:
        if leaf.is_box and not is_bounded(leaf).all():
            raise ValueError(
                f"{type(module).__name__} keeps actions within their bounds, but the env's {leaf.label} is "
                f"{leaf.space}, which lacks some. Give the action space finite bounds, or use PPOModule."
            )


def require_one_grid(module: object, spec: Spec, encoder: object, setting: str, alternative: str) -> None:
    """For a `setting` that convolves the observation itself, and so takes no `encoder` of the user's."""
    name = f"{type(module).__name__} with {setting}"
    if spec.observations.is_nested or not is_grid(spec.observations.leaves[0]):
        raise ValueError(
            f"{name} needs one picture or board as the observation, but the env has "
            f"{spec.observation_space}. Use {alternative}."
        )
    if encoder is not None:
        raise ValueError(f"{name} has an encoder of its own. Leave out encoder=, or use {alternative}.")


def require_picture(module: object, spec: Spec) -> Grid:
    leaf = spec.observations.leaves[0]
    if spec.observations.is_nested or not (is_image(leaf) and leaf.dtype == "uint8"):
        raise ValueError(
            f"{type(module).__name__} needs one picture of bytes as the observation, but the env has "
            f"{spec.observation_space}. ATCModule and VAEModule take any."
        )
    return Grid(leaf.shape)
