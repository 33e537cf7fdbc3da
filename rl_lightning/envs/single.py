"""A group of single envs, stepped in a plain loop."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from rl_lightning.core.spaces import Leaf
from rl_lightning.envs.group import LARGEST_REWARD, EnvGroup
from rl_lightning.envs.making import spec_of
from rl_lightning.envs.scoring import Tap, as_number, layers, stated_score


def _with_cost_in_info(observation: Any, reward: Any, cost: Any, *rest: Any) -> tuple[Any, ...]:
    """From the six values of Safety-Gymnasium's `step`."""
    return observation, reward, *rest[:2], {**(rest[2] or {}), "cost": as_number(cost)}


class SingleEnvs(EnvGroup):
    """
    Args:
        wait_reset: an env whose episode ends goes idle, and is reset by `wake`.
        close: what closes the envs, where they belong to something else.
    """

    def __init__(
        self,
        envs: Sequence[gymnasium.Env],
        offset: int,
        wait_reset: bool,
        close: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(spec_of(envs[0]), len(envs), offset)
        self._envs = envs
        self._wait_reset = wait_reset
        self._close = close
        self._taps = [Tap.under(env) for env in envs]
        self._ended: dict[int, tuple[float, bool]] = {}
        flags = (self.reward, self.first, self.valid, self.terminated, self.truncated)
        self._rows: list[Any] = [array.data for array in flags]
        pairs = zip(self.observation, self.next_observation, strict=True)
        self._advances = [(now.reshape(-1).data, then.reshape(-1).data) for now, then in pairs]
        # For one small vector per env, Python's own sum finds a NaN sooner than NumPy can be called.
        (_, values), *others = self._advances
        self._few_floats = values if values.format == "f" and len(values) <= 128 and not others else None
        self._successors = [self._slots(self.next_observation, index) for index in range(self.size)]

    def reset(self, seeds: Sequence[int]) -> None:
        self._ended.clear()
        self.idle = [False] * self.size
        self._scores, self.lengths = [0.0] * self.size, [0] * self.size
        for index, seed in enumerate(seeds):
            self._reset(index, seed=seed)
        self._check(self.observation)
        for current, successor in zip(self.observation, self.next_observation, strict=True):
            successor[...] = current

    def step(self, action: Sequence[np.ndarray]) -> None:
        # This is the innermost loop of sampling, where every NumPy call shows. Hence the memoryviews.
        reward_row, first, valid, terminated_row, truncated_row = self._rows
        for index, (env, env_action) in enumerate(zip(self._envs, self._decoder.each(action), strict=True)):
            terminated_row[index] = truncated_row[index] = False
            if self.idle[index]:
                reward_row[index], valid[index] = 0.0, False
                continue
            result = env.step(env_action)
            try:
                if len(result) == 6:
                    result = _with_cost_in_info(*result)
                observation, reward, terminated, truncated, info = result
                reward = float(reward) if isinstance(reward, float) else as_number(reward)
            except (TypeError, ValueError) as error:
                raise self._fail(
                    index,
                    "must return (observation, reward, terminated, truncated, info) from `step`, with "
                    f"one number as the reward: {error}",
                ) from None
            if not -LARGEST_REWARD < reward < LARGEST_REWARD:
                raise self._bad_reward(index, reward)
            self._write(self._successors[index], index, observation)
            reward_row[index], valid[index], first[index] = reward, True, False
            self._scores[index] += reward
            self.lengths[index] += 1
            if info:
                self.info.add(info)
            if self.read_info:
                self._keep_info(index, info)
            if terminated or truncated:
                self._end(index, bool(terminated), bool(truncated), info or {})
            elif self._is_masked[index] or (info and "action_mask" in info):
                self._set_next_mask(index, info.get("action_mask") if info else None)
        if self._few_floats is None or not math.isfinite(sum(self._few_floats)):
            self._check(self.next_observation)
        for current, successor in self._advances:
            current[:] = successor
        if self._ended and not self._wait_reset:
            self._restart()

    def wake(self) -> None:
        super().wake()
        self._restart()

    def score(self, index: int) -> float:
        tap = self._taps[index]
        return self._scores[index] if tap is None or tap.score is None else tap.score

    def has_time_limit(self) -> bool:
        return any(type(layer).__name__ == "TimeLimit" for layer in layers(self._envs[0]))

    def close(self) -> None:
        for close in [self._close] if self._close else [env.close for env in self._envs]:
            close()

    def _end(self, index: int, terminated: bool, truncated: bool, info: dict[str, Any]) -> None:
        self.terminated[index], self.truncated[index] = terminated, truncated
        self.info.add_final(info)
        self._set_final_mask(index, info.get("action_mask"))
        stated, tap = stated_score(info), self._taps[index]
        may_be_a_life = stated is None and not truncated and tap is not None and tap.score is not None
        self._ended[index] = (self.score(index) if stated is None else stated, may_be_a_life)
        self.idle[index] = self._wait_reset

    def _restart(self) -> None:
        for index, (score, may_be_a_life) in self._ended.items():
            tap = self._taps[index]
            resets = tap.resets if tap else 0
            self._reset(index)
            # A wrapper that ends episodes at each lost life resets the game only when that is over.
            if not (may_be_a_life and tap and tap.resets == resets):
                self._finish(index, score)
        self._ended.clear()
        self._check(self.observation)

    def _reset(self, index: int, **seed: Any) -> None:
        result = self._envs[index].reset(**seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict | None)):
            raise self._fail(index, "must return (observation, info) from `reset`.")
        self._write(self._slots(self.observation, index), index, result[0])
        self._set_mask(index, (result[1] or {}).get("action_mask"))
        self.first[index] = True

    def _slots(self, arrays: list[np.ndarray], index: int) -> list[tuple[Leaf, np.ndarray]]:
        leaves = self.spec.observations.leaves
        return [(leaf, array[index, ...]) for leaf, array in zip(leaves, arrays, strict=True)]

    def _write(self, slots: list[tuple[Leaf, np.ndarray]], index: int, observation: Any) -> None:
        """Copy at once, since an env may go on using its array."""
        for leaf, slot in slots:
            try:
                value = leaf.pick(observation) if leaf.path else observation
                # NumPy would broadcast some wrong shapes without a word.
                shape = value.shape if type(value) is np.ndarray else np.shape(value)
                if shape != leaf.shape:
                    raise ValueError(f"its shape is {tuple(shape)}, not {leaf.shape}")
                slot[...] = value
            except (LookupError, TypeError, ValueError, OverflowError) as error:
                reason = f"{error} is missing" if isinstance(error, KeyError) else error
                raise self._fail(
                    index, f"returned an {leaf.label} that is no {leaf.space}: {reason}."
                ) from None
