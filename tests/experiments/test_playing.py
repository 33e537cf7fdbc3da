"""`play` and `Video`."""

import random
import re
import sys
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest

from rl_lightning import SamplerDataModule, load
from rl_lightning.callbacks import Evaluation, Snapshot, Video
from rl_lightning.envs.group_factory import open_envs
from rl_lightning.envs.maker import EnvMaker
from rl_lightning.envs.tasks import Counter
from tests.support.cli import cli
from tests.support.extras import needs_dmc, needs_envpool
from tests.support.helpers import are_identical, fit, leftovers, run_script, small_data, small_ppo, trainer


class Fading(Counter):
    """A picture of odd sides that brightens with each step. Drawing it uses the global generators."""

    def __init__(self, length=5, pictures=10**9):
        super().__init__(length)
        self.pictures = pictures

    def render(self):
        random.random(), np.random.random()
        self.pictures -= 1
        return np.full((3, 7), self._step / 10) if self.pictures >= 0 else None


def film(path):
    frames = imageio_ffmpeg.read_frames(str(Path(path).absolute()))
    facts = next(frames)
    return np.array(
        [np.frombuffer(each, np.uint8).reshape(*facts["size"][::-1], 3) for each in frames]
    ), facts["fps"]


def test_films_are_capped_come_when_due_and_leave_training_alone():
    def run(*callbacks):
        return fit(small_ppo(), small_data(Fading, total_steps=96, steps_per_epoch=32), *callbacks)

    video = Video(dirpath="-my $films; 'x'", gap=2, episodes=3, max_frames=7, deterministic=False)
    assert are_identical(run(video), run()) and not leftovers()
    assert sorted(path.name for path in Path(video.dirpath).iterdir()) == [
        "step-000000064.mp4",
        "step-000000096.mp4",
    ]
    frames, _ = film(video.latest_path)
    np.testing.assert_allclose(frames[:, 20, 20, 0], 25.5 * np.array([0, 1, 2, 3, 4, 0, 1]), atol=3)


def test_an_env_that_cannot_draw_is_refused_before_training_and_one_that_stops_costs_no_run(notices):
    module = small_ppo()
    with pytest.raises(ValueError, match="Counter draws no pictures"):
        fit(module, small_data(Counter), Video())
    assert module.env_steps == 0
    assert fit(module, small_data(Fading), Video(env_kwargs={"pictures": 3})).env_steps == 64
    assert "no video of env step 64" in notices[-1] and not list(Path("videos").iterdir()) and not leftovers()


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(ImportError, match=r"rl-lightning\[video\]"):
        fit(None, None, Video())


@needs_dmc
def test_envs_of_each_kind_are_filmed_with_no_display(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    run_script(
        """
        import gymnasium
        from rl_lightning.callbacks import Video
        from tests.support.helpers import fit, small_data

        envs = ["InvertedPendulum-v5", "ALE/Breakout-v5", "dm_control/walker-walk-v0"]
        envs += ["MinAtar/Breakout-v1"]
        envs += [lambda: gymnasium.make("CartPole-v1"), lambda: gymnasium.make_vec("Pendulum-v1", 2)]
        for index, env in enumerate(envs):
            video = Video(dirpath=f"film{index}", max_frames=4, deterministic=False)
            fit(None, small_data(env, rollout_steps=2, total_steps=4), video)
        """
    )
    films = [film(f"film{index}/step-000000004.mp4") for index in range(6)]
    assert [fps for _, fps in films] == [25, 15, 40, 30, 50, 30] and films[1][0].shape == (4, 210, 160, 3)
    assert all(frames.std() > 5 and np.ptp(frames.astype(int), axis=0).any() for frames, _ in films)


def legacy_cartpole():
    import gym

    return gym.make("CartPole-v1", disable_env_checker=True)


@pytest.mark.parametrize("env", [legacy_cartpole, pytest.param("envpool/CartPole-v1", marks=needs_envpool)])
def test_envs_of_other_apis_are_filmed(env):
    fit(None, small_data(env), video := Video(max_frames=3))
    frames, _ = film(video.latest_path)
    assert len(frames) == 3 and frames.std() > 5


def test_ataris_picture_is_of_the_game_that_is_played():
    envs, generator = open_envs(EnvMaker("ALE/Pong-v5").drawing(), 1), np.random.default_rng(0)
    envs.reset([3])
    for _ in range(150):
        envs.step([generator.integers(6, size=1)])
        grey, picture = envs.observation[0][0, -1], envs.camera().picture()
        paddles = [
            np.flatnonzero(grey[14:77, 74] > 120) + 14,
            np.flatnonzero(picture[35:192, 141, 1] > 150) + 35,
        ]
        assert not len(paddles[0]) or abs((paddles[0].mean() + 0.5) * 2.5 - paddles[1].mean()) < 4
    assert len(paddles[0])
    envs.close()


@pytest.fixture
def checkpoint():
    fit(None, small_data("Pendulum-v1", env_kwargs={"max_episode_steps": 6}), Snapshot(dirpath="run"))
    return "run/last.ckpt"


def test_play_scores_the_held_out_seeds_and_takes_other_env_settings(checkpoint, capsys):
    def mean(flags):
        cli(f"play {flags}")
        return float(re.search("mean return (.*),", capsys.readouterr().out)[1])

    def tested(**env_kwargs):
        data = SamplerDataModule(env_kwargs=env_kwargs)
        (scores,) = trainer(Evaluation(episodes=3)).test(load(checkpoint), data, verbose=False)
        return pytest.approx(scores["eval/return"], rel=1e-5)

    assert mean("run --episodes 3") == tested()
    assert mean("--env_kwargs.g 1e2 run --episodes 3e0") == tested(g=100) != mean("run --episodes 3")
    assert len({mean(f"run {flags}") for flags in ("", "--seed 1", "--stochastic")}) == 3


def test_play_films_and_shows(checkpoint, monkeypatch, capsys):
    import pygame

    shown = []
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(
        pygame.display, "flip", lambda: shown.append(pygame.surfarray.array3d(pygame.display.get_surface()))
    )
    cli(f"play {checkpoint} --video 'my film.mp4' --window --episodes 2 --fps 200")
    frames, fps = film("my film.mp4")
    assert (len(frames), fps) == (12, 200) and np.abs(
        frames - np.swapaxes(shown, 1, 2).astype(int)
    ).mean() < 3
    monkeypatch.setattr(pygame.event, "get", lambda: [pygame.event.Event(pygame.QUIT)])
    cli(f"play {checkpoint} --window")
    assert len(shown) == 13


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("nowhere", "no checkpoint file"),
        ("run --vidoe a.mp4", "Did you mean '--video'"),
        ("run --video a.gif", "suffix must be"),
        ("run --episodes 0", "at least 1"),
        ("run --env Pendulm-v1", "Did you mean 'Pendulum-v1'"),
        ("run --env CartPole-v1", "but the module has"),
        ("run --env_kwargs g=3", "--env_kwargs takes"),
        ("run --import nothing", "No module named 'nothing'"),
        ("run --window", "no display"),
    ],
)
def test_bad_input(flags, message, checkpoint, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(SystemExit, match=message):
        cli(f"play {flags}")


@pytest.mark.parametrize("command", ["play", "export -o policy.pt2"])
def test_a_checkpoints_own_code_runs_only_once_it_is_allowed(command, monkeypatch):
    Path("my_networks.py").write_text(
        "from torch import nn\nopen('imported', 'w').close()\nclass Mine(nn.Flatten):\n"
        "    def __init__(self, space): super().__init__()\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    fit(small_ppo(encoder="my_networks.Mine"), None, Snapshot(dirpath="run"))
    del sys.modules["my_networks"]
    Path("imported").unlink()
    with pytest.raises(SystemExit, match="--import MODULE"):
        cli(f"{command} run")
    assert not Path("imported").exists()
    cli(f"{command} run --import my_networks")
    assert sys.modules.pop("my_networks") and Path("imported").exists()


def test_a_test_is_filmed_too():
    video = Video(max_frames=2)
    trainer(video).test(fit(), SamplerDataModule(lambda: gymnasium.make("CartPole-v1")), verbose=False)
    assert video.latest_path.name == "step-000000064-test.mp4"
