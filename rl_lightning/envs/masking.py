"""The method by which an env may offer its action mask."""

from collections.abc import Callable
from typing import Any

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
