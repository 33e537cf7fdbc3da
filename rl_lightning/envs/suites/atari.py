"""Atari with the preprocessing of Mnih et al. 2015, which ale-py does in C++."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorWrapper

from rl_lightning.core import checks
from rl_lightning.core.threads import usable_threads

_FROM_THE_ID = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")
_OURS_TO_SET = ("game", "batch_size", "autoreset_mode", "life_loss_info")
_WHOLE_SCREEN = {"grayscale": False, "stack_num": 1, "img_height": 210, "img_width": 160}


def is_atari(entry: EnvSpec) -> bool:
    return entry.entry_point == "ale_py.env:AtariEnv"


class GameScores:
    """Whole games' scores, for vector envs whose episodes are lives and whose rewards are clipped."""

    def __init__(self, count: int) -> None:
        self.scores: np.ndarray = np.zeros(count)
        """Of the games under way."""

    def take(self, position: int) -> float:
        """End a game early."""
        score, self.scores[position] = float(self.scores[position]), 0.0
        return score

    def add(self, raw_reward: np.ndarray, is_game_over: np.ndarray) -> dict[str, Any]:
        """The `info` entries that `RecordEpisodeStatistics` would give."""
        scores = self.scores + raw_reward
        self.scores = np.where(is_game_over, 0.0, scores)
        return {"episode": {"r": scores}, "_episode": is_game_over}


class Atari(VectorWrapper):
    """Skips 4 frames and takes the maximum of the last two, shrinks them to 84 by 84 grey, stacks 4, and
    starts games with up to 30 no-ops. `options` are those of `ale_py.AtariVectorEnv`.

    Args:
        episodic_life: a lost life ends the episode, but not the game or its score. (ale-py's own option of
            this name starts a new game.)
        reward_clipping: the learner gets rewards from -1 to 1. Scores are never clipped.
        render_mode: with "rgb_array", `render` gives the screen in colour. A vector env cannot draw, so a
            second emulator then plays the same games.
    """

    takes_a_seed_each = True

    def __init__(
        self,
        entry: EnvSpec,
        *,
        num_envs: int,
        episodic_life: bool = False,
        reward_clipping: bool = True,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        from ale_py.vector_env import AtariVectorEnv

        offered = {*inspect.signature(AtariVectorEnv).parameters} - {*_OURS_TO_SET}
        for name in options:
            checks.choice("Each key of an Atari game's env_kwargs", name, sorted(offered))
        settings: Any = {name: entry.kwargs[name] for name in _FROM_THE_ID} | options
        checks.number("repeat_action_probability", settings["repeat_action_probability"], 0, 1)
        settings.setdefault("num_threads", min(num_envs, usable_threads()))
        settings |= {
            "num_envs": num_envs,
            "autoreset_mode": AutoresetMode.SAME_STEP,
            "reward_clipping": False,
        }
        super().__init__(AtariVectorEnv(**settings))
        self.frames_per_step = options.get("frameskip", 4)
        self.time_limit = settings["max_num_frames_per_episode"]
        self.games = GameScores(num_envs)
        self._twin = None
        if checks.choice("render_mode", render_mode, [None, "rgb_array"]):
            self._twin = AtariVectorEnv(**settings | _WHOLE_SCREEN)
            self.env.metadata = {**self.env.metadata, "render_fps": 60 / self.frames_per_step}
        self._episodic_life = checks.flag("episodic_life", episodic_life)
        self._reward_clipping = checks.flag("reward_clipping", reward_clipping)

    def reset(self, *, seed: int | Sequence[int] | None = None, options: Any = None) -> tuple[Any, Any]:
        seeds: Any = np.array(seed) if isinstance(seed, Sequence) else seed
        observation, info = self.env.reset(seed=seeds, options=options)
        if self._twin is not None:
            self._screens = self._twin.reset(seed=seeds, options=options)[0]
        self._lives, self.games.scores[:] = info["lives"].copy(), 0.0
        return observation, {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, truncated, given = self.env.step(actions)
        if self._twin is not None:
            self._screens = self._twin.step(actions)[0]
        is_game_over = terminated | truncated
        info = self.games.add(reward, is_game_over)
        if self._episodic_life:
            # Some games show no lives left for a few frames before they end.
            terminated = terminated | ((given["lives"] < self._lives) & (given["lives"] > 0) & ~is_game_over)
            self._lives = given["lives"].copy()
        if (terminated | truncated).any():
            pairs = enumerate(is_game_over)
            info["final_obs"] = [
                (given["final_obs"] if is_over else observation)[env] for env, is_over in pairs
            ]
        if self._reward_clipping:
            reward = reward.clip(-1, 1)
        return observation, reward, terminated, truncated, info

    def render(self) -> Any:
        return None if self._twin is None else tuple(self._screens[:, 0])

    def close(self, **kwargs: Any) -> None:
        if self._twin is not None:
            self._twin.close()
        super().close(**kwargs)
