"""Many copies of a tabular POMDP, stepped as arrays."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rl_lightning.core import checks
from rl_lightning.envs.pomdp.parser import read_pomdp


class POMDP(VectorEnv):
    """An episode opens with an observation of its own, numbered after the file's.

    Costs become negative rewards. `info["state"]` is the hidden state that the action was taken in.

    Args:
        path: a file in Cassandra's format. None is the tiger problem.
        max_episode_steps: the steps in an episode, since the format has no ends.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(
        self, path: str | os.PathLike[str] | None = None, num_envs: int = 1, max_episode_steps: int = 20
    ) -> None:
        self.num_envs = checks.count("num_envs", num_envs)
        self._length = checks.count("max_episode_steps", max_episode_steps)
        file = Path(__file__).with_name("tiger.pomdp") if path is None else Path(path).expanduser()
        self.tables = tables = read_pomdp(file)
        actions, _, self._opening = tables.observations.shape
        self.single_observation_space = spaces.Discrete(self._opening + 1)
        self.single_action_space = spaces.Discrete(actions)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._start, self._transitions, self._observations = (each.cumsum(-1) for each in tables[:3])

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._state, self._step = self._draw(self._start[None]), 0
        return np.full(self.num_envs, self._opening), {}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        before, self._step = self._state, self._step + 1
        self._state = self._draw(self._transitions[actions, before])
        observation = self._draw(self._observations[actions, self._state])
        reward = self.tables.rewards[actions, before, self._state, observation]
        info: dict[str, Any] = {"state": before}
        if is_over := self._step >= self._length:
            info["final_obs"], observation = observation, self.reset()[0]
        return observation, reward, np.zeros(self.num_envs, bool), np.full(self.num_envs, is_over), info

    def _draw(self, running_sums: np.ndarray) -> np.ndarray:
        return (running_sums <= self.np_random.random((self.num_envs, 1)) * running_sums[:, -1:]).sum(1)
