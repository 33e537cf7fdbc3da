"""The rule of `scoring`, for a vector env, its wrappers and the envs inside it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lightning.envs.scoring import (
    Listener,
    Score,
    find_recorder,
    find_rescalers,
    is_same_return,
    may_change_rewards,
    see_through,
    stated_score,
)
from rl_lightning.envs.sub_envs import SubEnvFacts, score_so_far
from rl_lightning.envs.unwrapping import AnyEnv, ask_sub_envs, declared, wrapper_chain


class _Tap(Listener):
    """Sums a layer's rewards for each env, leaving out the steps that only reset."""

    def __init__(self, layer: AnyEnv, valid: np.ndarray) -> None:
        super().__init__(layer)
        self._valid = valid
        self.totals = np.zeros(len(valid))

    def after_step(self, result: Any) -> Any:
        if np.size(result[1]) == len(self._valid):
            self.totals += np.where(self._valid, np.reshape(result[1], -1), 0.0)
        else:
            self.totals[:] = np.nan
        return result


class _Games(_Tap):
    """The games that a recorder sees. Its own sums will not do: a partial reset clears them all."""

    def __init__(self, recorder: AnyEnv, valid: np.ndarray, inner: _Tap) -> None:
        super().__init__(recorder, valid)
        self._inner = inner
        self.over: dict[int, Score] = {}
        self._is_under_way = np.zeros(len(valid), bool)

    def score(self, position: int) -> Score:
        total = float(self.totals[position])
        return Score(total, float(self._inner.totals[position]), total)

    def after_step(self, result: Any) -> Any:
        super().after_step(result)
        self._is_under_way |= self._valid
        self._close(np.logical_or(result[2], result[3]))
        return result

    def before_reset(self, options: Any) -> None:
        self._close((options or {}).get("reset_mask", True))

    def _close(self, which: Any) -> None:
        for position in np.flatnonzero(self._is_under_way & which).tolist():
            self.over[position] = self.score(position)
            self.totals[position] = self._inner.totals[position] = 0.0
            self._is_under_way[position] = False


class VectorScorer:
    """
    Args:
        valid: kept up to date by the caller: whether the step under way is a real one for each env.
    """

    def __init__(self, env: AnyEnv, valid: np.ndarray, sub_envs: Sequence[SubEnvFacts]) -> None:
        *_, base = wrapper_chain(env)
        recorder = find_recorder(env)
        self._env = env
        self._suite = None if recorder is not None else declared(env, "games")
        self._has_recorder = [sub_env.has_recorder for sub_env in sub_envs] or [False] * len(valid)
        is_tapped = self._suite is None and may_change_rewards(env)
        self._inner = _Tap(base, valid) if is_tapped else None
        self._games = _Games(recorder, valid, self._inner) if self._inner and recorder is not None else None
        rescalers = find_rescalers(env) if is_tapped and not self._games else []
        self._rescalers = [(_Tap(layer, valid), _Tap(layer.env, valid)) for layer in rescalers]
        self._taps = [tap for pair in [(self._inner, self._games), *self._rescalers] for tap in pair if tap]

    def start(self) -> None:
        """After a reset of all envs."""
        for tap in self._taps:
            tap.totals[:] = 0.0
        if self._games:
            self._games.over.clear()

    def has_games_over(self) -> bool:
        return bool(self._games and self._games.over)

    def finished(
        self, position: int, paid: float, info: dict[str, Any], sub_env: Score | None, ends: tuple[bool, bool]
    ) -> Score | None:
        """The score of the episode that is over with this step or reset, if one is.

        Args:
            sub_env: what the env inside has reported.
            ends: `terminated` and `truncated`.
        """
        if self._games:
            return self._games.over.pop(position, None)
        if self._has_recorder[position]:
            return sub_env
        if not any(ends):
            return None
        stated = stated_score(info)
        if self._suite:
            if stated is None and not ends[1]:  # Our suites state every game's score, so this was a life.
                return None
            stated = self._suite.take(position) if stated is None else stated
            return Score(stated, stated, paid)
        score = self._seen_through(position, paid, sub_env)
        for tap in self._taps:
            tap.totals[position] = 0.0
        if stated is None:
            return score
        return score._replace(reported=stated, inner=score.inner if self._inner or sub_env else stated)

    def score(self, position: int, paid: float) -> Score:
        """Of the episode so far."""
        if self._games:
            return self._games.score(position)
        if self._suite:
            total = float(self._suite.scores[position])
            return Score(total, total, paid)
        sub_envs = ask_sub_envs(self._env, score_so_far)
        sub_env = sub_envs[position] if sub_envs else None
        if sub_env and self._has_recorder[position]:
            return sub_env
        return self._seen_through(position, paid, sub_env)

    def _seen_through(self, position: int, paid: float, sub_env: Score | None) -> Score:
        rescaled = [
            (float(gave.totals[position]), float(got.totals[position])) for gave, got in self._rescalers
        ]
        inner = float(self._inner.totals[position]) if self._inner else paid
        reported = see_through(paid, rescaled)
        if sub_env and is_same_return(inner, sub_env.paid):
            reported, inner = see_through(reported, [(sub_env.paid, sub_env.reported)]), sub_env.inner
        return Score(reported, inner, paid)
