"""Where an env offers its action mask, if not in `info`."""

from collections.abc import Callable
from typing import Any

from rl_lightning.core.specs import Spec
from rl_lightning.envs.layers import layers
from rl_lightning.envs.macro_steps import MacroSteps


def mask_method(env: Any) -> Callable[[], Any] | None:
    """The outermost `action_masks`. One beneath `MacroSteps` is for other actions."""
    for layer in layers(env):
        if callable(method := getattr(layer, "action_masks", None)):
            return method
        if isinstance(layer, MacroSteps):
            break
    return None


def mask_leaf(spec: Spec) -> int | None:
    """The place among the observation's leaves of an `action_mask` with an entry per choice."""
    for place, leaf in enumerate(spec.observations.leaves):
        if leaf.path == ("action_mask",) and leaf.size == spec.masks.size:
            return place
    return None
