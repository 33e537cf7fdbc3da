"""An env's own rules for goals, which hindsight applies to goals that were never set."""

import copy
import dis
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from rl_lightning.core.log import logger
from rl_lightning.core.specs import Spec, mask_in_observation
from rl_lightning.envs.maker import EnvMaker, spec_of
from rl_lightning.envs.packed_info import InfoPacker, entry_of
from rl_lightning.envs.tensors.simulators import Simulator
from rl_lightning.envs.unwrapping import declared, find_attribute, mask_method

Infos = Sequence[dict[Any, Any]]
Rule = Callable[[np.ndarray, np.ndarray, Infos], np.ndarray]

_TRIAL_STEPS = 7
_FEWEST_INFO_BYTES, _MOST_INFO_BYTES = 512, 2**16


def require_goals(spec: Spec) -> None:
    space = spec.observation_space
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    achieved, desired = parts.get("achieved_goal"), parts.get("desired_goal")
    if achieved is None or desired is None or achieved.shape is None or achieved.shape != desired.shape:
        raise ValueError(
            "hindsight needs an env with goals: a Dict observation whose 'achieved_goal' and 'desired_goal' "
            f"have one shape, and a compute_reward method. This env observes {space}. Leave hindsight out."
        )


class GoalRules:
    """`compute_reward` and, if there is one, `compute_terminated`, of an env that is kept for the purpose.

    Rules that take one goal at a time are called so. If they can read `info`, the maker is told to have its
    envs pack each step's. `info_width` is then the bytes to keep of it, and `needs_info` whether they are
    known to read it. Each argument of a rule has one leading dimension, and `packed` has those bytes.
    """

    def __init__(self, maker: EnvMaker, seed: int) -> None:
        if isinstance(made := maker.make(1), Simulator):
            raise ValueError(
                "Hindsight needs an env of its own to ask for rewards. Leave it out for a simulator."
            )
        self.close = made.close
        try:
            env: Any = made
            if isinstance(made, VectorEnv):
                has_rule = declared(made, "compute_reward") is not None
                env = _FirstOfPool(made) if has_rule else getattr(made.unwrapped, "envs", [None])[0]
            if find_attribute(env, "compute_reward") is None:
                raise ValueError(
                    "hindsight needs a single env with compute_reward(achieved_goal, desired_goal, info), to "
                    f"reward the goals that it swaps in. {made} has none. Add it, or leave hindsight out."
                )
            achieved, desired, paid, infos = _trial(env, seed)
            read: set[Any] = set()
            names = [name for name in ("compute_reward", "compute_terminated") if find_attribute(env, name)]
            self._rules = {name: _batched(env, name, achieved, desired, infos, read) for name in names}
            uses_info = any(_uses_info(find_attribute(env, name)) for name in names)
            self._packer = maker.info_packer = _packer_for(infos, read) if uses_info else None
            self.info_width, self.needs_info = self._packer.width if self._packer else 0, bool(read)
            if not np.allclose(self._rules["compute_reward"](achieved, desired, infos), paid, atol=1e-5):
                logger.warning(
                    "The env's step pays other rewards than its compute_reward gives, so hindsight mixes two "
                    "kinds. If a wrapper changes rewards, give it a compute_reward that does the same."
                )
        except BaseException:
            made.close()
            raise

    def reward(self, achieved: np.ndarray, desired: np.ndarray, *packed: np.ndarray) -> np.ndarray:
        return self._rules["compute_reward"](achieved, desired, self._infos(len(achieved), *packed))

    def terminated(self, achieved: np.ndarray, desired: np.ndarray, *packed: np.ndarray) -> np.ndarray:
        if (rule := self._rules.get("compute_terminated")) is None:
            return np.zeros(len(achieved), bool)
        return rule(achieved, desired, self._infos(len(achieved), *packed)) != 0

    def _infos(self, count: int, packed: np.ndarray | None = None) -> Infos:
        return (
            [{}] * count if packed is None or self._packer is None else list(map(self._packer.unpack, packed))
        )


class _FirstOfPool(gymnasium.Env):
    """The first env of a pool that has rules for goals, so that they can be tried as a single env's are."""

    def __init__(self, pool: VectorEnv) -> None:
        self._pool = pool
        self.observation_space, self.action_space = pool.single_observation_space, pool.single_action_space
        self.compute_reward = find_attribute(pool, "compute_reward")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self._pool.reset(seed=seed)
        return self._first(observation), self._first(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self._pool.step(
            np.stack([action] * self._pool.num_envs)
        )
        return self._first(observation), reward[0], terminated[0], truncated[0], self._first(info)

    @staticmethod
    def _first(batched: dict[str, Any]) -> dict[str, Any]:
        return {key: rows[0] for key, rows in batched.items() if isinstance(rows, np.ndarray)}


class _WatchedInfo(dict[Any, Any]):
    """Notes the keys that are asked for."""

    def __init__(self, info: dict[Any, Any], read: set[Any]) -> None:
        super().__init__(info)
        self._read = read

    def __contains__(self, key: object) -> bool:
        self._read.add(key)
        return super().__contains__(key)

    def __getitem__(self, key: Any) -> Any:
        self._read.add(key)
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        self._read.add(key)
        return super().get(key, default)


def _uses_info(method: Any) -> bool:
    """False only if the code never mentions its third argument. A trial could miss a rare branch."""
    code = getattr(getattr(method, "__func__", None), "__code__", None)
    if code is None or code.co_argcount < 4 or code.co_flags & inspect.CO_VARARGS:
        return True
    mentions = (each.argval for each in dis.get_instructions(code))
    return any(code.co_varnames[3] in (each if isinstance(each, tuple) else [each]) for each in mentions)


def _packer_for(infos: Infos, read: set[Any]) -> InfoPacker:
    """The width is a power of two, so that a resumed run arrives at that of its saved replay."""
    sizes = (
        sum(len(entry_of(key, info[key], _MOST_INFO_BYTES) or b"") for key in read & info.keys())
        for info in infos
    )
    packer = InfoPacker(max(_FEWEST_INFO_BYTES, 1 << (2 * max(sizes)).bit_length()), frozenset(read))
    for info in infos:  # Refuses what cannot be kept.
        packer.pack(info, np.zeros(packer.width, np.uint8))
    return packer


def _trial(env: gymnasium.Env, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, Infos]:
    """The goals after a few random steps, the rewards paid and the infos."""
    rows, infos = [], []
    env.action_space.seed(seed)
    observation, info = env.reset(seed=seed)
    for _ in range(_TRIAL_STEPS):
        observation, reward, terminated, truncated, info = env.step(_allowed_action(env, observation, info))
        rows.append([np.array(observation[key]) for key in ("achieved_goal", "desired_goal")] + [reward])
        infos.append({key: _snapshot(value) for key, value in (info or {}).items()})
        if terminated or truncated:
            observation, info = env.reset()
    achieved, desired, paid = map(np.array, zip(*rows, strict=True))
    return achieved, desired, paid.reshape(-1), infos


def _snapshot(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, np.ndarray | dict | list) else value


def _allowed_action(env: gymnasium.Env, observation: Any, info: Any) -> Any:
    if not isinstance(env.action_space, spaces.Discrete):
        return env.action_space.sample()
    mask = (info or {}).get("action_mask")
    if mask is None and (method := mask_method(env)):
        mask = method()
    if mask is None and mask_in_observation(spec_of(env)) is not None:
        mask = observation["action_mask"]
    return env.action_space.sample(None if mask is None else np.asarray(mask, np.int8).reshape(-1))


def _batched(
    env: Any, name: str, achieved: np.ndarray, desired: np.ndarray, infos: Infos, read: set[Any]
) -> Rule:
    """Adds the keys of `info` that the rule reads to `read`."""
    method = find_attribute(env, name)

    def at_once(achieved: np.ndarray, desired: np.ndarray, infos: Infos) -> np.ndarray:
        column = np.fromiter(infos, object, len(infos))
        return np.asarray(method(achieved, desired, column), np.float32).reshape(len(achieved))

    def singly(achieved: np.ndarray, desired: np.ndarray, infos: Infos) -> np.ndarray:
        results = [method(*step) for step in zip(achieved, desired, infos, strict=True)]
        return np.asarray(results, np.float32).reshape(len(achieved))

    def attempt(rule: Rule) -> tuple[np.ndarray | Exception, set[Any]]:
        keys: set[Any] = set()
        # With goals both met and missed, a rule that pools a whole batch cannot pass for one that does not.
        goals = np.concatenate([achieved, achieved]), np.concatenate([desired, achieved])
        try:
            return rule(*goals, [_WatchedInfo(info, keys) for info in infos] * 2), keys
        except Exception as error:
            return error, keys

    (expected, read_singly), (results, read_at_once) = attempt(singly), attempt(at_once)
    if isinstance(results, Exception) and isinstance(expected, Exception):
        raise ValueError(
            f"hindsight calls {name}(achieved_goal, desired_goal, info) with a step's goals and its info, "
            f"and that failed ({expected!r}). Make it depend on those alone."
        ) from expected
    takes_batches = not isinstance(results, Exception) and (
        isinstance(expected, Exception) or (np.allclose(results, expected) and read_singly <= read_at_once)
    )
    read |= read_at_once if takes_batches else read_singly
    return at_once if takes_batches else singly
