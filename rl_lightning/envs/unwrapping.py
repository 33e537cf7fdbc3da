"""An env's wrappers, and the envs inside a vector env."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rl_lightning.envs.macro_steps import MacroSteps

AnyEnv = gymnasium.Env | VectorEnv
Found = TypeVar("Found")


def wrapper_chain(env: AnyEnv) -> Iterator[Any]:
    """The env's wrappers from the outside in, and then the env itself."""
    while True:
        yield env
        fields = getattr(env, "__dict__", {})
        is_wrapper = any(kind.__name__.endswith("Wrapper") for kind in type(env).__mro__)
        if (inner := fields.get("env" if is_wrapper else "legacy")) is None:
            return
        env = inner


def find_attribute(env: AnyEnv, name: str) -> Any:
    """That of the outermost layer that has one, or None."""
    return next((getattr(layer, name) for layer in wrapper_chain(env) if hasattr(layer, name)), None)


def declared(env: AnyEnv, name: str) -> Any:
    """An attribute by which one of our own wrappers describes itself, or None."""
    ours = (
        layer for layer in wrapper_chain(env) if type(layer).__module__.startswith("rl_lightning.envs.suites")
    )
    return next((getattr(layer, name) for layer in ours if hasattr(layer, name)), None)


def ask_sub_envs(env: AnyEnv, question: Callable[[Any], Found]) -> list[Found]:
    """The answer for each env of a `SyncVectorEnv` or an `AsyncVectorEnv`. Other envs show none."""
    *_, base = wrapper_chain(env)
    if isinstance(base, SyncVectorEnv):
        return [question(sub_env) for sub_env in base.envs]
    if isinstance(base, AsyncVectorEnv):
        base.set_attr("rl_lightning_ask", [_ask_in_subprocess] * base.num_envs)
        return list(base.call("rl_lightning_ask", question))
    return []


def _ask_in_subprocess(question: Callable[[Any], Found]) -> Found:
    # `call` hands a function only its arguments. The loop that has called this one holds the env.
    held = sys._getframe(1).f_locals.values()
    return question(next(value for value in held if isinstance(value, gymnasium.Env)))


def time_limit(env: AnyEnv) -> int:
    """The longest that any layer states, or 0."""
    registration = getattr(env.unwrapped, "spec", None)
    stated = [getattr(layer, "__dict__", {}).get("_max_episode_steps") for layer in wrapper_chain(env)]
    stated += [declared(env, "time_limit"), getattr(registration, "max_episode_steps", None)]
    return max((steps for steps in stated if isinstance(steps, int)), default=0)


def mask_method(env: AnyEnv) -> Callable[[], Any] | None:
    """The outermost `action_masks`. One beneath `MacroSteps` is for other actions."""
    for layer in wrapper_chain(env):
        if callable(method := getattr(layer, "action_masks", None)):
            return method
        if isinstance(layer, MacroSteps):
            break
    return None
