"""MiniGrid and POPGym from an id, and HalfCheetah's target velocities."""

import copy
import sys

import gymnasium
import numpy as np
import pytest

from rl_lightning import DQNModule, SamplerDataModule
from rl_lightning.envs.ids import is_provided
from rl_lightning.envs.maker import EnvMaker
from tests.support.helpers import fit


@pytest.mark.fresh_workers
@pytest.mark.parametrize(
    ("env", "package"), [("MiniGrid-Fetch-5x5-N2-v0", "minigrid"), ("popgym-RepeatFirstEasy-v0", "popgym")]
)
def test_an_id_is_enough_in_a_worker_too(env, package):
    pytest.importorskip(package)
    data = SamplerDataModule(env, num_envs=1, num_workers=1, total_steps=32, warmup_steps=24)
    assert fit(DQNModule(batch_size=4, hidden_sizes=[8]), data).updates > 0 and is_provided(env)


@pytest.mark.parametrize("env", ["MiniGrid-Unknown-v0", "popgym-Unknown-v0"])
def test_a_missing_package_comes_with_its_install_command(env, monkeypatch):
    monkeypatch.setitem(sys.modules, package := env.partition("-")[0].lower(), None)
    with pytest.raises(ImportError, match=rf"rl-lightning\[{package}\]"):
        EnvMaker(env).make(1)


@pytest.mark.filterwarnings("ignore:.*is out of date")
def test_every_minigrid_task_keeps_to_its_new_space():
    pytest.importorskip("minigrid")
    names = [name for name in gymnasium.registry if name.startswith("MiniGrid-") and "WFC" not in name]
    for name in names:
        env = EnvMaker(name).make(1)
        assert env.observation_space.contains(env.reset(seed=0)[0]), name
    assert len(names) > 50


def test_a_mission_is_the_words_in_its_blanks_and_is_left_out_if_it_has_none():
    pytest.importorskip("minigrid")
    env = EnvMaker("MiniGrid-GoToObject-6x6-N2-v0").make(1)
    colours, kinds = env.unwrapped.observation_space["mission"].ordered_placeholders
    for seed in range(5):
        colour, kind = env.reset(seed=seed)[0]["mission"]
        assert env.unwrapped.mission == f"go to the {colours[colour]} {kinds[kind]}"
    env.unwrapped.mission = "dance"
    with pytest.raises(ValueError, match="'dance' is none that"):
        env.step(0)
    assert set(EnvMaker("MiniGrid-DoorKey-5x5-v0").make(1).reset()[0]) == {"image", "direction"}


@pytest.mark.parametrize(
    ("wrapper", "kind"),
    [
        ("ImgObsWrapper", "Box"),
        ("FlatObsWrapper", "Box"),
        ("RGBImgPartialObsWrapper", "Box"),
        ("FullyObsWrapper", "MultiDiscrete"),
    ],
)
def test_minigrids_own_wrappers_get_the_env_as_it_is(wrapper, kind):
    wrappers = pytest.importorskip("minigrid.wrappers")
    env = EnvMaker("MiniGrid-DoorKey-5x5-v0", wrappers=[getattr(wrappers, wrapper)]).make(1)
    space = env.observation_space
    assert type(space["image"] if isinstance(space, gymnasium.spaces.Dict) else space).__name__ == kind
    assert space.contains(env.reset(seed=0)[0])


def test_the_cheetah_is_paid_for_keeping_to_its_velocity():
    env = gymnasium.make("rl_lightning/HalfCheetahVel-v0", n_tasks=40)
    tasks = env.unwrapped.tasks
    assert len(tasks) == 40 and 0 < min(tasks) < 0.5 and 2.5 < max(tasks) < 3
    assert copy.deepcopy(env.unwrapped).tasks == tasks and env.spec.max_episode_steps == 200
    env.unwrapped.set_task(2)
    env.reset(seed=0)
    _, reward, *_, info = env.step(np.full(6, 0.5, "f"))
    assert reward == pytest.approx(-abs(info["x_velocity"] - 2) - 0.05 * 1.5)
    with pytest.raises(ValueError, match="must be a finite number"):
        env.unwrapped.set_task({"velocity": 1})
