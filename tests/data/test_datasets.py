"""Stored data: its formats, what is wrong with it, and collecting it."""

import json
import os
import pickle
import signal
from pathlib import Path

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from rl_lightning import DQNModule, collect
from rl_lightning.callbacks import Snapshot
from rl_lightning.envs.tasks import Counter
from tests.support.cli import cli
from tests.support.datasets import Trap, arrays, read, save
from tests.support.envs import AnySpaces, Masked
from tests.support.extras import needs_raw_pictures
from tests.support.helpers import fit, small_data
from tests.support.modules import ACTION_SPACES, OBSERVATION_SPACES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.mark.parametrize("path", ["plain.npz", "packed.npz", "data.hdf5"])
def test_no_step_gets_a_successor_from_another_episode(path):
    steps = read(save(path, arrays()))
    assert steps["observation"].ravel().tolist() == [0, 1, 2, 3, 5]
    assert steps["next_observation"].ravel().tolist() == [1, 2, 2, 4, 6]
    assert steps["reward"].tolist() == [0, 0.5, 1, 1.5, 2.5]
    flags = [np.flatnonzero(steps[name]).tolist() for name in ("first", "terminated", "truncated")]
    assert flags == [[0, 3, 4], [2], [3, 4]]


def test_stored_successors_keep_every_step_and_show_unmarked_ends():
    successors = np.asfortranarray([[1], [2], [9], [4], [9], [6], [9]], "f")
    steps = read(save("data.npz", arrays(timeouts=None, next_observations=successors)))
    assert np.array_equal(steps["next_observation"], successors)
    assert np.flatnonzero(steps["truncated"]).tolist() == [4, 6]


@pytest.mark.parametrize("path", ["data.npz", "data.hdf5"])
@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"rewards": None, "rewrd": np.zeros(7)}, "rewards is missing.*Is it 'rewrd'"),
        ({"actions": np.zeros((6, 1))}, "actions has 6 rows, but observations has 7"),
        ({"rewards": np.array([0, 0, 0, np.nan, 0, 0, 0])}, "rewards holds a NaN or an infinity in row 3"),
        ({"observations": np.full((7, 1), 1e300)}, "observations holds a NaN or an infinity in row 0"),
        ({"terminals": np.full(7, 0.5)}, "terminals holds a value other than 0 or 1"),
        ({"next_observations": np.zeros((7, 2))}, r"next_observations has rows of shape \(2,\)"),
    ],
)
def test_bad_arrays_are_named_with_their_file(path, changes, problem):
    with pytest.raises(ValueError, match=f"In {path}, {problem}"):
        read(save(path, arrays(**changes)))


@pytest.mark.parametrize("path", ["data.npz", "packed.npz", "data.hdf5", "set/data/main_data.hdf5"])
def test_a_cut_off_file_is_named(path):
    collect("set", env=Counter, steps=20) if "/" in path else save(path, arrays())
    os.truncate(path, os.path.getsize(path) * 2 // 3)
    with pytest.raises(ValueError, match=f"In {path.partition('/')[0]}.* cut off"):
        read(path)


def test_nothing_is_unpickled():
    with pytest.raises(ValueError, match=r"In data.npz, rewards holds object values"):
        read(save("data.npz", arrays(rewards=np.array([Trap()] * 7))))
    Path("data.pkl").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ValueError, match=r"In data.pkl, the first bytes"):
        read("data.pkl")
    assert not Path("unpickled").exists()


def test_minari_loads_what_collect_wrote_and_makes_its_env_again(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("sets").absolute()))
    cli("collect --env Pendulum-v1 --env_kwargs.g 3 --steps 450 --seed 0 --out sets/swing-v0")
    data = minari.load_dataset("swing-v0")
    assert (data.total_steps, [len(each) for each in data]) == (450, [200, 200, 50])
    env = data.recover_environment()
    env.reset()
    cos, sin, speed = data[0].observations[0]
    env.unwrapped.state = np.array([np.arctan2(sin, cos), speed])
    observation, reward, *_ = env.step(data[0].actions[0])
    assert observation == pytest.approx(data[0].observations[1], abs=1e-5) and env.unwrapped.g == 3
    assert reward == pytest.approx(data[0].rewards[0], abs=1e-4) and np.abs(data[0].actions).max() > 1.9
    assert np.allclose(read("swing-v0")["action"][:200], data[0].actions / 2)


@needs_raw_pictures
def test_nested_spaces_and_pictures_make_the_round_trip():
    observations = spaces.Dict(
        OBSERVATION_SPACES["nested"].spaces | {"big": spaces.Box(0, 255, (40, 40, 3), "B")}
    )
    collect("set", env=lambda: AnySpaces(observations, ACTION_SPACES["any"]), episodes=3, num_envs=2)
    data, steps = minari.MinariDataset("set/data"), read("set")
    assert np.array_equal(data[0].observations["big"][1:], steps["next_observation/big"][:3])
    assert np.array_equal(data[2].observations["others"][0][:-1], steps["observation/others/0"][6:])
    assert np.array_equal(data[1].actions[0] + 1, steps["action/0"][3:6]) and len(data) == 3


@pytest.mark.parametrize("side", [2, 40], ids=["raw", "jpeg"])
@needs_raw_pictures
def test_we_load_what_minari_wrote(side, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("sets").absolute()))
    frames = np.arange(0, 200, 50, dtype="B").reshape(4, 1, 1, 1) * np.ones((side, side, 3), "B")
    episode = EpisodeBuffer(
        observations=frames,
        actions=np.array([1, 2, 1]),
        rewards=[1, 2, 3],
        terminations=[False, False, True],
        truncations=[False] * 3,
    )
    given = {
        "observation_space": spaces.Box(0, 255, frames.shape[1:], "B"),
        "action_space": spaces.Discrete(2, start=1),
    }
    minari.create_dataset_from_buffers("theirs/set-v0", [episode] * 2, **given)
    steps, theirs = read("theirs/set-v0"), minari.load_dataset("theirs/set-v0")[1]
    assert np.array_equal(steps["next_observation"][3:], theirs.observations[1:])
    assert steps["action"].tolist() == [0, 1, 0] * 2 and steps["terminated"].tolist() == [0, 0, 1] * 2


def test_a_missing_minari_field_and_a_newer_format_are_named():
    collect("set", env=Counter, steps=10)
    with h5py.File("set/data/main_data.hdf5", "a") as file:
        del file["episode_1/actions"]
    with pytest.raises(ValueError, match="In set/data, episode_1/actions is missing"):
        read("set")
    metadata = json.loads((path := Path("set/data/metadata.json")).read_text())
    path.write_text(json.dumps(metadata | {"rl_lightning": {"version": 2}}))
    with pytest.raises(ValueError, match="newer rl_lightning"):
        read("set")


@pytest.mark.parametrize("fault", [KeyboardInterrupt, RuntimeError])
def test_an_interrupted_collect_keeps_its_finished_episodes(fault):
    class Faulty(Counter):
        def step(self, action):
            if (self._episode, self._step) == (13, 0):
                if fault is RuntimeError:
                    raise fault
                signal.raise_signal(signal.SIGINT)
            return super().step(action)

    with pytest.raises(fault):
        collect("set", env=Faulty, steps=1000)
    data = minari.MinariDataset("set/data")
    assert 12 <= len(data) < 20 and all(len(each) == 5 and each.terminations[-1] for each in data)
    with pytest.raises(FileExistsError, match="overwrites nothing"):
        collect("set", env=Counter)


def test_a_checkpoint_collects_with_its_own_policy_env_and_masks():
    module = fit(DQNModule(), small_data("CartPole-v1"), Snapshot(dirpath="run"))
    cli("collect run/last.ckpt --deterministic --episodes 2 --out set")
    steps = read("set")
    assert np.array_equal(steps["action"], module.predict(steps["observation"])[0])
    collect("masked", env=Masked, steps=20)
    steps = read("masked")
    assert steps["action_mask"].sum(1).max() == 2 and steps["action_mask"][range(20), steps["action"]].all()


def test_saved_replay_is_read_as_the_episodes_that_were_played():
    def stacked():
        return gymnasium.wrappers.FrameStackObservation(Counter(), 3)

    fit(DQNModule(), small_data(stacked, warmup_steps=8), Snapshot(dirpath="run", replay=True))
    steps = read("run")
    assert steps["observation"][:, -1, 2].tolist() == ([0, 1, 2, 3, 4] * 6 + [0, 1]) * 2
    assert np.array_equal(steps["next_observation"][:, -2], steps["observation"][:, -1])
    assert np.flatnonzero(steps["truncated"]).tolist() == [31, 63]
