"""Atari, Box2D, dm_control, MinAtar, MuJoCo and envpool, from an id."""

import contextlib
import ctypes.util
import sys

import gymnasium
import numpy as np
import pytest

from rl_lightning import DQNModule, PPOModule, SACModule, SamplerDataModule
from rl_lightning.callbacks import Evaluation
from rl_lightning.envs.group_factory import open_envs
from rl_lightning.envs.maker import EnvMaker
from tests.support.extras import needs_box2d, needs_dmc, needs_envpool
from tests.support.helpers import KeepReplay, MemoryLogger, collect, fit, small_ppo

# Each of these packages takes seconds to load.
pytestmark = [pytest.mark.xdist_group("suites"), pytest.mark.fresh_workers]
needs_a_renderer = pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs libosmesa6")


@pytest.mark.parametrize(
    ("module_class", "env", "env_kwargs", "shape", "frames"),
    [
        (DQNModule, "ALE/Pong-v5", {}, (4, 84, 84), 4),
        pytest.param(DQNModule, "envpool/Pong-v5", {}, (4, 84, 84), 4, marks=needs_envpool),
        pytest.param(DQNModule, "envpool/CartPole-v1", {}, (4,), 1, marks=needs_envpool),
        (DQNModule, "MinAtar/Breakout-v1", {}, (10, 10, 4), 1),
        pytest.param(DQNModule, "LunarLander-v3", {}, (8,), 1, marks=needs_box2d),
        (SACModule, "Hopper-v5", {}, (11,), 1),
        pytest.param(SACModule, "dm_control/walker-walk-v0", {}, None, 1, marks=needs_dmc),
        pytest.param(
            SACModule,
            "dm_control/cartpole-balance-v0",
            {"pixels": True, "action_repeat": 2},
            (3, 84, 84, 3),
            2,
            marks=[needs_a_renderer, needs_dmc],
        ),
    ],
)
def test_an_id_is_enough(module_class, env, env_kwargs, shape, frames):
    logger, keep = MemoryLogger(), KeepReplay()
    sizes = {"num_envs": 2, "total_steps": 32, "warmup_steps": 24, "replay_capacity": 2000}
    data = SamplerDataModule(env, env_kwargs=env_kwargs, **sizes)
    evaluation = Evaluation(episodes=1, max_episode_steps=5)
    module = fit(module_class(batch_size=4, hidden_sizes=[8]), data, evaluation, keep, logger=logger)
    assert module.spec.observation_space.shape == shape and module.updates > 0
    assert logger.series("eval/length") == {32: 5}
    assert logger.series("train/frames") == ({32: 32 * frames} if frames > 1 else {})
    if frames > 1:
        assert keep.replay.nbytes / 2000 < 1.1 * np.prod(shape[1:])


def play(env, env_kwargs, seeds=(1, 2), games=1):
    """Random actions until the first env has finished some games. Returns its steps and those games."""
    generator, steps = np.random.default_rng(0), []
    with contextlib.closing(open_envs(EnvMaker(env, env_kwargs), len(seeds))) as envs:
        envs.reset(seeds)
        while len(finished := [episode for episode in envs.episodes if episode.env == 0]) < games:
            before = envs.observation[0][0].copy()
            envs.step([generator.integers(envs.spec.action_space.n, size=envs.size)])
            if envs.valid[0]:
                slides = np.array_equal(before[1:], envs.next_observation[0][0][:-1])
                steps.append((envs.reward[0], envs.terminated[0], envs.truncated[0], slides))
    return np.array(steps).T, finished


def test_atari_clips_rewards_and_ends_lives_for_learning_but_scores_whole_games():
    (raw, ends, _, slides), (game,) = play("ALE/SpaceInvaders-v5", {"reward_clipping": False})
    (reward, lives, _, also_slides), games = play("ALE/SpaceInvaders-v5", {"episodic_life": True})
    assert raw.max() > 1 and np.array_equal(reward, raw.clip(-1, 1)) and slides.all() and also_slides.all()
    assert (ends.sum(), lives.sum()) == (1, 3)
    assert games == [game] == [(0, raw.sum(), len(raw))]


@needs_envpool
def test_envpools_atari_scores_whole_games_too():
    (reward, terminated, *_), (game,) = play(
        "envpool/SpaceInvaders-v5", {"episodic_life": True, "reward_clip": True}
    )
    assert terminated.sum() == 3 and game.score >= 5 * reward.sum() > 0


def test_ataris_time_limit_is_no_end():
    (_, terminated, truncated, slides), _ = play("ALE/Pong-v5", {"max_num_frames_per_episode": 100}, games=2)
    assert not terminated.any() and truncated.sum() == 2 and slides.all()


def test_sticky_actions_follow_the_id_unless_they_are_set():
    def is_seed_free(env, **env_kwargs):
        settings = {"noop_max": 0, "max_num_frames_per_episode": 1200, **env_kwargs}
        runs = [play(env, settings, seeds=[seed])[0] for seed in (1, 2)]
        return np.array_equal(*runs)

    assert not is_seed_free("ALE/SpaceInvaders-v5")
    assert is_seed_free("ALE/SpaceInvaders-v5", repeat_action_probability=0)
    assert is_seed_free("SpaceInvadersNoFrameskip-v4")


def wrapped_pool(num_envs):
    import envpool

    return gymnasium.vector.VectorWrapper(
        envpool.make("CartPole-v1", env_type="gymnasium", num_envs=num_envs)
    )


@pytest.mark.parametrize("env", ["envpool/CartPole-v1", wrapped_pool])
@needs_envpool
def test_a_pool_follows_the_runs_seed(env):
    first, again, other = (collect(env, seed=seed) for seed in (1, 1, 2))
    assert (first == again).all() and not first["valid"].all()
    assert len(np.unique([run["observation"][0, :, 0] for run in (first, other)])) == 4


def test_atari_is_the_same_in_workers(capfd):
    settings = {"total_steps": 32, "rollout_steps": 16}
    serial, parallel = (collect("ALE/Breakout-v5", small_ppo(), num_workers=n, **settings) for n in (0, 1))
    assert serial["observation"].equal(parallel["observation"])
    assert "Overriding" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("env", "env_kwargs", "message"),
    [
        ("ALE/Pongg-v5", {}, "Did you mean 'ALE/Pong-v5'"),
        ("ALE/Pong-v5", {"episodic_lives": True}, "Did you mean 'episodic_life'"),
        ("ALE/Pong-v5", {"repeat_action_probability": 25}, "from 0 to 1"),
        pytest.param("envpool/CartPol-v1", {}, "Did you mean 'CartPole-v1'", marks=needs_envpool),
        pytest.param(
            "envpool/CartPole-v1", {"batch_size": 1}, "all of its envs at once", marks=needs_envpool
        ),
        pytest.param(
            "dm_control/walker-wlak-v0", {}, "Did you mean 'dm_control/walker-walk-v0'", marks=needs_dmc
        ),
    ],
)
def test_a_mistake_is_named(env, env_kwargs, message):
    with pytest.raises(ValueError, match=message):
        fit(PPOModule(), SamplerDataModule(env, env_kwargs=env_kwargs))


@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [
        ("ALE/Unknown-v5", "ale_py", "atari"),
        ("dm_control/a-b-v0", "dm_control", "dmc"),
        ("envpool/A-v1", "envpool", "envpool"),
        ("LunarLander-v3", "Box2D", "box2d"),
    ],
)
def test_a_missing_package_comes_with_its_install_command(env, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=rf"pip install \"rl-lightning\[{extra}\]\""):
        fit(PPOModule(), SamplerDataModule(env))
