"""Which return is reported, under each kind of wrapper and in each kind of vector env."""

import contextlib
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import (
    ClipReward,
    NormalizeReward,
    RecordEpisodeStatistics,
    TimeLimit,
    TransformReward,
    vector,
)
from stable_baselines3.common.atari_wrappers import ClipRewardEnv
from stable_baselines3.common.monitor import Monitor

from rl_lightning.callbacks import Evaluation
from rl_lightning.envs.group_factory import open_envs
from rl_lightning.envs.maker import EnvMaker
from rl_lightning.envs.tasks import Counter
from rl_lightning.samplers import episode_runner, heartbeat
from tests.support.envs import EpisodicLife, Game
from tests.support.helpers import MemoryLogger, fit, small_data


class PlayOn(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self.env.reset()[0] if terminated or truncated else observation, reward, False, False, info


class Bonus(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 1, *rest


def negated(env=None):
    return TransformReward(env or Game(), lambda reward: -reward)


def clipped(env=None):
    return ClipReward(env or Game(), -1, 1)


# A game has six steps that pay 50. Each case gives the reported return, the length and the inner return.
CASES = {
    "defined": (negated, -300, 6, 300),
    "shaped": (lambda: Bonus(Game()), 306, 6, 300),
    "clipped": (clipped, 300, 6, 300),
    "normalised": (lambda: ClipRewardEnv(NormalizeReward(Game())), 300, 6, 300),
    "clipped inside": (lambda: TimeLimit(clipped(), 4), 200, 4, 200),
    "defined, then clipped": (lambda: clipped(negated()), -300, 6, 300),
    "clipped, then defined": (lambda: negated(clipped()), -6, 6, 300),
    "clipped, then shaped": (lambda: Bonus(clipped()), 12, 6, 300),
    "recorded inside": (lambda: negated(RecordEpisodeStatistics(Game(), stats_key="own")), 300, 6, 300),
    "recorded outside": (lambda: Monitor(clipped()), 6, 6, 300),
    "limit outside": (lambda: TimeLimit(negated(Monitor(Game())), 4), 200, 4, 200),
    "restarts": (lambda: TimeLimit(PlayOn(Game()), 9), 450, 9, 450),
    "lives": (lambda: EpisodicLife(Game()), 100, 2, 100),
    "recorded lives": (lambda: clipped(EpisodicLife(Monitor(Game()))), 300, 6, 300),
}


def play(make, count=2, steps=30):
    with contextlib.closing(open_envs(EnvMaker(make), count)) as envs:
        envs.reset(range(envs.size))
        for step in range(steps):
            envs.step([np.zeros(envs.size, np.int64)])
            if not step:
                first_step = envs.score(0).reported
        taken = envs.take_statistics()
    return list(zip(taken.returns, taken.lengths, taken.inner_returns, strict=True)), first_step


def in_sync(make, mode):
    return lambda: VectorWrapper(SyncVectorEnv([make] * 2, autoreset_mode=mode))


@pytest.mark.parametrize("case", CASES)
def test_single_and_vector_envs_report_the_same_return(case):
    make, score, length, inner = CASES[case]
    forms = [make, *(in_sync(make, mode) for mode in AutoresetMode), lambda: AsyncVectorEnv([make] * 2)]
    for form in forms:
        played, first_step = play(form)
        assert len(played) >= 6 and set(played) == {(score, length, inner)}
        assert first_step == score / length


def test_a_recorder_under_a_wrapper_that_restarts_reports_its_whole_games():
    played, _ = play(lambda: TimeLimit(PlayOn(Monitor(Game())), 9), count=1, steps=18)
    assert [score for score, *_ in played] == [300, 300]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("wrap", "factor"),
    [
        (vector.RecordEpisodeStatistics, 50),
        (lambda env: vector.NormalizeReward(vector.ClipReward(env, -1, 1)), 50),
        (lambda env: vector.TransformReward(env, lambda reward: reward + 1), 51),
        (lambda env: vector.RecordEpisodeStatistics(vector.ClipReward(env, -1, 1)), 1),
        (lambda env: vector.TransformReward(vector.RecordEpisodeStatistics(env), np.negative), 50),
    ],
)
def test_vector_wrappers_follow_the_rule_with_episodes_out_of_step(wrap, factor, mode):
    members = [Game, lambda: TimeLimit(Game(), 4)]
    played, _ = play(lambda: wrap(SyncVectorEnv(members, autoreset_mode=mode)))
    assert set(played) == {(6 * factor, 6, 300), (4 * factor, 4, 200)}


@pytest.mark.parametrize("settings", [{}, {"sampler": "batched", "num_workers": 1}, {"wait_reset": True}])
def test_the_inner_return_is_logged_where_it_differs(settings):
    fit(None, small_data(negated, **settings), Evaluation(episodes=1), logger=(logger := MemoryLogger()))
    for stage in ("train", "eval"):
        assert set(logger.series(f"{stage}/return").values()) == {-300}
        assert set(logger.series(f"{stage}/inner_return").values()) == {300}


def test_no_inner_return_is_logged_where_it_is_the_same():
    fit(None, small_data(clipped), Evaluation(episodes=1), logger=(logger := MemoryLogger()))
    assert logger.series("eval/return") and not any("inner" in name for _, row in logger.rows for name in row)


def test_a_long_episode_is_played_to_its_end_and_shows_progress():
    before = heartbeat._own[0]
    module = fit(None, small_data(functools.partial(Counter, 10_500)), Evaluation(episodes=1))
    metrics = module.trainer.callback_metrics
    assert (metrics["eval/return"], metrics["eval/capped"]) == (10_500, 0)
    assert heartbeat._own[0] - before > 10_500


def test_only_an_episode_that_outlasts_its_time_limit_counts_as_endless(monkeypatch):
    monkeypatch.setattr(episode_runner, "_LONGEST_UNSTATED_EPISODE", 50)
    for endless in (lambda: Counter(10**9), lambda: PlayOn(TimeLimit(Counter(), 3))):
        with pytest.raises(ValueError, match=r"not ended after 50 steps.*max_episode_steps"):
            fit(None, small_data(endless), Evaluation(episodes=1))
    limited = in_sync(lambda: TimeLimit(Counter(10**9), 80), AutoresetMode.NEXT_STEP)
    assert (
        fit(None, small_data(limited), Evaluation(episodes=1)).trainer.callback_metrics["eval/return"] == 80
    )
