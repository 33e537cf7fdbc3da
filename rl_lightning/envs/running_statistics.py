"""Wrappers that normalise observations by statistics of their own, which no other copy of the env has."""

import re

import gymnasium

from rl_lightning.envs.unwrapping import AnyEnv, ask_sub_envs, wrapper_chain

_SWITCHES = ("update_running_mean", "training", "norm_obs")
_OF_REWARDS = re.compile(r"rew|(^|_)ret")
_COUNT = re.compile(r"count|^_?(n|num_steps|steps|samples)$")


def find_running_statistics(env: AnyEnv) -> str | None:
    """The name of the first such wrapper that has not been frozen."""
    *wrappers, _ = wrapper_chain(env)
    for layer in wrappers:
        if _keeps_statistics(layer) and all(getattr(layer, name, True) for name in _SWITCHES):
            return type(layer).__name__
    return next(filter(None, ask_sub_envs(env, find_running_statistics)), None)


def refuse_running_statistics(wrapper: str | None) -> None:
    if wrapper is not None:
        raise ValueError(
            f"The env's {wrapper} keeps running statistics of observations. An evaluation env would start "
            "with none, and a checkpoint cannot hold them, so scores would be wrong. Remove the wrapper and "
            "pass normalize_observations=True to the module. If its statistics are fixed, set "
            "`update_running_mean = False` on it."
        )


def _keeps_statistics(layer: AnyEnv) -> bool:
    fields = {name: value for name, value in vars(layer).items() if not _OF_REWARDS.search(name)}
    if fields.get("obs_rms") is not None or fields.get("ob_rms") is not None:
        return True
    parts = [getattr(value, "__dict__", {}) for name, value in fields.items() if name != "env"]
    parts += [fields] if isinstance(layer, gymnasium.ObservationWrapper) else []
    return any(any("mean" in name for name in part) and any(map(_COUNT.search, part)) for part in parts)
