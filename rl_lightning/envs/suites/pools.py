"""envpool's envs as vector envs that can be seeded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rl_lightning.envs.suites.atari import GameScores
from rl_lightning.envs.unwrapping import wrapper_chain

_BOOKKEEPING = ("env_id", "players", "elapsed_step")


def adopt_pool(env: Any) -> Any:
    """`env`, with a `Pool` in place of the envpool that it is or wraps."""
    *outer, inner = wrapper_chain(env)
    if not any(kind.__module__.startswith("envpool.") for kind in type(inner).__mro__):
        return env
    if not isinstance(inner, VectorEnv):
        raise TypeError("Make envpool's envs with env_type='gymnasium'.")
    is_fetch = type(inner).__name__.startswith("GymnasiumRoboticsFetch")
    pool = FetchPool(inner) if is_fetch else Pool(inner)
    if not outer:
        return pool
    outer[-1].env = pool
    return env


class Pool(VectorEnv):
    """A pool's seed is fixed when it is made, so a seeded `reset` makes it again.

    Otherwise every rank, every worker and every evaluation would play the same episodes.
    """

    takes_a_seed_each = True
    autoreset_mode = AutoresetMode.NEXT_STEP

    def __init__(self, pool: Any) -> None:
        if pool.is_async or pool.config["max_num_players"] > 1:
            raise ValueError(
                "A pool must step all of its envs at once: leave batch_size and max_num_players out."
            )
        self._pool = pool
        self.num_envs = pool.num_envs
        self.metadata = {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space = pool.single_observation_space
        self.single_action_space = pool.single_action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._is_atari = "episodic_life" in pool.config
        self.frames_per_step = pool.config["frame_skip"] if self._is_atari else 1
        self.time_limit = pool.config["max_episode_steps"]
        self.games = GameScores(self.num_envs) if self._is_atari else None

    def reset(self, *, seed: int | Sequence[int] | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:
            seeds = list(seed if isinstance(seed, Sequence) else range(seed, seed + self.num_envs))
            former, spec = self._pool, type(self._pool.spec)
            settings = {**former.config, "seed": seeds[0], "env_seed": seeds}
            self._pool = type(former)(spec(spec.gen_config(**settings)))
            for name in [name for name in vars(former) if name.startswith("_render_")]:  # Not in its config.
                setattr(self._pool, name, getattr(former, name))
            former.close()
        if self.games:
            self.games.scores[:] = 0.0
        return self._pool.reset()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self._pool.step(actions)
        if self.games:  # Beside what the learner gets, it gives the game's own reward and end.
            info = self.games.add(info["reward"], np.logical_or(info["terminated"], truncated))
        info = {key: value for key, value in info.items() if key not in _BOOKKEEPING}
        return observation, reward, terminated, truncated, info

    def render(self) -> Any:
        return self._pool.render()

    def close_extras(self, **_: Any) -> None:
        self._pool.close()


class FetchPool(Pool):
    """Has the rule for rewards that hindsight needs, which envpool keeps in C++ (Plappert et al. 2018)."""

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        config = self._pool.config
        distance = np.linalg.norm(achieved_goal - desired_goal, axis=-1)
        if config["frame_stack"] > 1:
            distance = distance[..., -1]
        if config["reward_type"] == "sparse":
            return np.where(distance > config["distance_threshold"], -1.0, 0.0)
        return -distance
