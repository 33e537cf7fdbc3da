"""VMAS (Bettini et al. 2022, arXiv:2207.03530), whose agents one policy steers together."""

import importlib
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from rl_lightning.core import checks
from rl_lightning.envs.legacy import convert_space

_USUAL_TIME_LIMIT = 100  # VMAS sets none, and most scenarios never end by themselves. This is BenchMARL's.


def make_vmas(scenario: str, **kwargs: Any) -> Any:
    vmas = importlib.import_module("vmas")
    known = [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]
    if scenario not in known:  # VMAS would run any file of that name.
        raise ValueError(f"VMAS has no scenario {scenario!r}.{checks.suggestion(scenario, known)}")
    kwargs.pop("render_mode", None)
    return vmas.make_env(scenario, **{"max_steps": _USUAL_TIME_LIMIT, **kwargs})


def is_vmas(env: Any) -> bool:
    return any(kind.__module__ == "vmas.simulator.environment.environment" for kind in type(env).__mro__)


class Team:
    """An observation and an action have a part for each agent. The reward is the mean of theirs."""

    def __init__(self, env: Any) -> None:
        self.unwrapped = env
        env.terminated_truncated = True
        self.num_envs, self.device, self.max_episode_length = env.num_envs, env.device, env.max_steps
        self.single_observation_space: spaces.Space[Any] = convert_space(env.observation_space)
        self.single_action_space: spaces.Space[Any] = convert_space(env.action_space)
        self.metadata = {"render_fps": round(1 / env.world.dt)}

    def reset(self, seed: int) -> tuple[Any, dict[str, Any]]:
        return self.unwrapped.reset(seed=seed), {}

    def step(self, action: Any) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:
        env = self.unwrapped
        last, rewards, terminated, truncated, infos = env.step(action if env.dict_spaces else list(action))
        names = [agent.name for agent in env.agents]
        info = dict(infos) if env.dict_spaces else dict(zip(names, infos, strict=True))
        reward = torch.stack(list(rewards.values()) if isinstance(rewards, Mapping) else rewards).mean(0)
        ended = (terminated | truncated).nonzero()[:, 0].tolist()
        return (
            self._restart(ended) if ended else last,
            reward,
            terminated,
            truncated,
            info | {"final_obs": last},
        )

    def render(self) -> Any:
        return self.unwrapped.render(mode="rgb_array")

    def _restart(self, ended: list[int]) -> Any:
        """VMAS can reset only all envs or a single one."""
        env = self.unwrapped
        if len(ended) == self.num_envs:
            return env.reset()
        for index in ended:
            observation = env.reset_at(index, return_observations=index == ended[-1])
        return observation
