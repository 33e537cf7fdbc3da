"""An env's own rules for goals, which hindsight applies to goals that were never set."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from rl_lightning.core.notices import logger
from rl_lightning.core.specs import Spec
from rl_lightning.envs.making import EnvMaker
from rl_lightning.envs.scoring import layers

Rule = Callable[[np.ndarray, np.ndarray], np.ndarray]

_TRIAL_STEPS = 7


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

    They get an empty `info`. Rules that take one goal at a time are called so.
    """

    def __init__(self, maker: EnvMaker, seed: int) -> None:
        made = maker.make(1)
        self.close = made.close
        try:
            env: Any = made
            if isinstance(made, VectorEnv):
                env = getattr(made.unwrapped, "envs", [None])[0]
            if _find_method(env, "compute_reward") is None:
                raise ValueError(
                    "hindsight needs a single env with compute_reward(achieved_goal, desired_goal, info), to "
                    f"reward the goals that it swaps in. {made} has none. Add it, or leave hindsight out."
                )
            achieved, desired, paid = _trial(env, seed)
            self.reward = _batched(env, "compute_reward", achieved, desired)
            self.terminated: Rule = lambda achieved, _: np.zeros(len(achieved), bool)
            if _find_method(env, "compute_terminated") is not None:
                rule = _batched(env, "compute_terminated", achieved, desired)
                self.terminated = lambda achieved, desired: rule(achieved, desired) != 0
            if not np.allclose(self.reward(achieved, desired), paid, atol=1e-5):
                logger.warning(
                    "The env's step pays other rewards than its compute_reward gives, so hindsight mixes two "
                    "kinds. If a wrapper changes rewards, give it a compute_reward that does the same."
                )
        except BaseException:
            made.close()
            raise


def _find_method(env: Any, name: str) -> Any:
    """That of the outermost wrapper that has one, or else the env's own."""
    return next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), None)


def _trial(env: Any, seed: int) -> tuple[np.ndarray, ...]:
    """The goals after a few random steps, and the rewards paid."""
    rows = []
    env.action_space.seed(seed)
    _, info = env.reset(seed=seed)
    for _ in range(_TRIAL_STEPS):
        mask = (info or {}).get("action_mask") if isinstance(env.action_space, spaces.Discrete) else None
        action = env.action_space.sample(None if mask is None else np.asarray(mask, np.int8))
        observation, reward, terminated, truncated, info = env.step(action)
        rows.append([np.array(observation[key]) for key in ("achieved_goal", "desired_goal")] + [reward])
        if terminated or truncated:
            _, info = env.reset()
    achieved, desired, paid = map(np.array, zip(*rows, strict=True))
    return achieved, desired, paid.reshape(-1)


def _batched(env: Any, name: str, achieved: np.ndarray, desired: np.ndarray) -> Rule:
    method = _find_method(env, name)

    def at_once(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        infos = np.full(len(achieved), {})
        return np.asarray(method(achieved, desired, infos), np.float32).reshape(len(achieved))

    def singly(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        results = [method(*pair, {}) for pair in zip(achieved, desired, strict=True)]
        return np.asarray(results, np.float32).reshape(len(achieved))

    # With goals both met and missed, a rule that pools a whole batch cannot pass for one that does not.
    achieved, desired = np.concatenate([achieved, achieved]), np.concatenate([desired, achieved])
    try:
        expected = singly(achieved, desired)
    except Exception as error:
        if _agrees(at_once, achieved, desired, None):
            return at_once
        raise ValueError(
            f"hindsight calls {name}(achieved_goal, desired_goal, info) with an empty info, and that failed "
            f"({error!r}). Make it depend on the two goals alone."
        ) from error
    return at_once if _agrees(at_once, achieved, desired, expected) else singly


def _agrees(rule: Rule, achieved: np.ndarray, desired: np.ndarray, expected: np.ndarray | None) -> bool:
    try:
        results = rule(achieved, desired)
    except Exception:
        return False
    return expected is None or bool(np.allclose(results, expected))
