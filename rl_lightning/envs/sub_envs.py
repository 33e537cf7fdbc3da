"""What a vector env would not pass on from the single envs inside it: their scores and their masks."""

from typing import Any, NamedTuple

import gymnasium

from rl_lightning.core.specs import Spec
from rl_lightning.envs.legacy import HALF_MIGRATED
from rl_lightning.envs.scoring import Listener, Score, Scorer, may_change_rewards
from rl_lightning.envs.unwrapping import mask_method, time_limit

SCORE_KEY = "rl_lightning_score"
_LISTENER = "rl_lightning_listener"


class SubEnvFacts(NamedTuple):
    has_recorder: bool
    time_limit: int


class _SubEnvListener(Listener):
    """Adds them to `info`. It also checks observations, which the vector env would cast without a word."""

    def __init__(self, env: gymnasium.Env, spec: Spec) -> None:
        self._scores: list[Score] = []
        self.scorer = Scorer(env, self._scores.append) if may_change_rewards(env) else None
        self._masks = mask_method(env) if spec.masks.size else None
        self._whole_leaves = [leaf for leaf in spec.observations.leaves if leaf.is_whole]
        if self.scorer or self._masks or self._whole_leaves:
            super().__init__(env)

    def after_step(self, result: Any) -> Any:
        if len(result) != 5:
            raise ValueError(f"An env's `step` returned {len(result)} values.{HALF_MIGRATED}")
        observation, reward, terminated, truncated, info = result
        return observation, reward, terminated, truncated, self._complete(observation, info, terminated)

    def after_reset(self, result: Any) -> Any:
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise ValueError(f"An env's `reset` did not return (observation, info).{HALF_MIGRATED}")
        observation, info = result
        return observation, self._complete(observation, info, False)

    def _complete(self, observation: Any, info: dict[str, Any], terminated: bool) -> dict[str, Any]:
        for leaf in self._whole_leaves:
            try:
                leaf.require_held(leaf.pick(observation))
            except ValueError as error:
                raise ValueError(
                    f"An env returned an {leaf.label} that is no {leaf.space}: {error}."
                ) from None
        if self._masks and not terminated and "action_mask" not in info:
            info = {**info, "action_mask": self._masks()}
        if self._scores:
            info = {**info, SCORE_KEY: self._scores.pop()}
        return info


def follow_sub_env(env: gymnasium.Env) -> SubEnvFacts:
    vars(env)[_LISTENER] = sub_env = _SubEnvListener(env, Spec(env.observation_space, env.action_space))
    return SubEnvFacts(bool(sub_env.scorer and sub_env.scorer.has_recorder), time_limit(env))


def score_so_far(env: gymnasium.Env) -> Score | None:
    scorer = vars(env)[_LISTENER].scorer
    return scorer and scorer.score()
