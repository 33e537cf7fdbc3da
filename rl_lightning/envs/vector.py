"""A group of Gymnasium vector envs, in any autoreset mode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rl_lightning.envs.group import LARGEST_REWARD, EnvGroup
from rl_lightning.envs.making import spec_of
from rl_lightning.envs.scoring import Tap, declared, stated_score


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # The attribute comes first: `metadata` can be one dict shared by all envs of a class.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def _info_of(info: dict[str, Any], index: int) -> dict[str, Any]:
    """One env's part of a batched info, where `_key` says which envs have given `key`."""
    part: dict[str, Any] = {}
    for key, values in info.items():
        if str(key).startswith("_") or (f"_{key}" in info and not info[f"_{key}"][index]):
            continue
        if isinstance(values, dict):
            part[key] = _info_of(values, index)
        elif isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0:
            part[key] = values[index] if index < len(values) else None
    return part


class VectorEnvs(EnvGroup):
    def __init__(self, envs: Sequence[VectorEnv], offset: int) -> None:
        width = envs[0].num_envs
        super().__init__(spec_of(envs[0]), width * len(envs), offset)
        self._envs = envs
        self._rows = [slice(start, start + width) for start in range(0, self.size, width)]
        self._taps = [Tap.under(env) for env in envs]
        self._mode = _autoreset_mode(envs[0])
        self._is_resetting = np.zeros(self.size, bool)
        self._states_scores = False

    def reset(self, seeds: Sequence[int]) -> None:
        self._scores, self.lengths = [0.0] * self.size, [0] * self.size
        self._is_resetting[:] = False
        self.first[:] = True
        for env, rows in zip(self._envs, self._rows, strict=True):
            # Given one seed, they would use its successors, which other runs' envs may have too.
            is_gymnasiums = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
            takes_list = is_gymnasiums or declared(env, "takes_a_seed_each")
            seed: Any = list(seeds[rows]) if takes_list else seeds[rows.start]
            observation, info = env.reset(seed=seed)
            self._write(self.observation, rows, observation)
            for index in range(rows.start, rows.stop):
                self._set_mask(index, _info_of(info, index - rows.start).get("action_mask"))
        self._check(self.observation)

    def step(self, action: Sequence[np.ndarray]) -> None:
        self.valid[:] = ~self._is_resetting
        for env, tap, rows in zip(self._envs, self._taps, self._rows, strict=True):
            self._step_one(env, tap, rows, self._decoder.batch([leaf[rows] for leaf in action]))
        self._check(self.next_observation)
        self._check(self.observation)
        has_ended = self.terminated | self.truncated
        if self._mode == AutoresetMode.NEXT_STEP:
            self.first[:] = self._is_resetting
            self._is_resetting = has_ended
        else:
            self.first[:] = has_ended

    def has_time_limit(self) -> bool:
        return bool(declared(self._envs[0], "has_time_limit"))

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _step_one(self, env: VectorEnv, tap: Tap | None, rows: slice, action: Any) -> None:
        observation, reward, terminated, truncated, info = env.step(action)
        self._states_scores |= "_episode" in info
        valid = self.valid[rows]
        self._write(self.observation, rows, observation)
        for current, successor in zip(self.observation, self.next_observation, strict=True):
            successor[rows] = current[rows]
        rewards = np.where(valid, np.reshape(reward, valid.shape), 0.0)
        raw = np.reshape(tap.reward, -1) if tap and np.size(tap.reward) == valid.size else rewards
        self.terminated[rows] = valid & np.asarray(terminated, bool)
        self.truncated[rows] = valid & np.asarray(truncated, bool)
        has_ended = self.terminated[rows] | self.truncated[rows]

        for position, index in enumerate(range(rows.start, rows.stop)):
            own = _info_of(info, position) if info else {}
            if valid[position]:
                if not abs(rewards[position]) < LARGEST_REWARD:
                    raise self._bad_reward(index, rewards[position])
                self._scores[index] += float(raw[position])
                self.lengths[index] += 1
                self.info.add(own.get("final_info", own))
                self._keep_info(index, own.get("final_info", own))
            if has_ended[position]:
                self._end(index, own)
            else:
                self._set_next_mask(index, own.get("action_mask"))
        self.reward[rows] = rewards

        if self._mode == AutoresetMode.DISABLED and has_ended.any():
            observation, info = env.reset(options={"reset_mask": has_ended.copy()})
            self._write(self.observation, rows, observation, only=has_ended)
            for position in np.flatnonzero(has_ended).tolist():
                self._set_mask(rows.start + position, _info_of(info, position).get("action_mask"))

    def _end(self, index: int, info: dict[str, Any]) -> None:
        if self._mode == AutoresetMode.SAME_STEP:
            if info.get("final_obs") is None:
                raise self._fail(index, 'resets in the same step, but gave no info["final_obs"].')
            for leaf, array in zip(self.spec.observations.leaves, self.next_observation, strict=True):
                array[index] = leaf.pick(info["final_obs"])
        final = info.get("final_info", info)
        self.info.add_final(final)
        has_reset = self._mode == AutoresetMode.SAME_STEP
        self._set_mask(index, info.get("action_mask") if has_reset else None)
        self._set_final_mask(index, (info.get("final_info", {}) if has_reset else info).get("action_mask"))
        stated = stated_score(final if "episode" in final else info)
        self._states_scores |= stated is not None
        # Once an env is known to state its scores, an end without one is only a lost life.
        if stated is not None or not self._states_scores:
            self._finish(index, self._scores[index] if stated is None else stated)

    def _write(self, arrays: list[np.ndarray], rows: slice, observation: Any, only: Any = ...) -> None:
        for leaf, array in zip(self.spec.observations.leaves, arrays, strict=True):
            values, expected = np.asarray(leaf.pick(observation)), array[rows].shape
            if values.shape != expected:
                raise ValueError(f"The vector env's {leaf.label} has shape {values.shape}, not {expected}.")
            array[rows][only] = values[only]
