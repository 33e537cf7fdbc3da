"""Data sets as other people save them: the names of their arrays, their spaces, and what they point to."""

import json
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from gymnasium import spaces

from rl_lightning import BEARModule, DQNModule, SACModule, collect, load
from rl_lightning.callbacks import Evaluation, Snapshot
from rl_lightning.core.specs import Spec
from rl_lightning.data.datasets.combined import CombinedDataset
from rl_lightning.envs.tasks import Counter
from tests.support.datasets import Trap, arrays, read, save, stored
from tests.support.helpers import KeepReplay, fit, small_data, trainer

ROWS = np.arange(7)
ENDED, TIMED_OUT, FIRST = ROWS == 2, ROWS == 4, np.isin(ROWS, [0, 3, 5])
DONE = ENDED | TIMED_OUT


def marked(**markers):
    return arrays(terminals=None, timeouts=None) | markers


def with_actions(path, actions, observation_size=1):
    count = len(actions)
    fields = {"observations": np.zeros((count, observation_size), "f"), "rewards": np.ones(count)}
    return save(path, fields | {"actions": np.asarray(actions), "terminals": np.ones(count)})


def spec_of(*paths, spec=None):
    corpus = CombinedDataset(list(map(Path, paths)), spec)
    corpus.close()
    return corpus.spec


def actions_under(space, path):
    corpus = CombinedDataset([Path(path)], Spec(spec_of(path).observation_space, space))
    try:
        return np.concatenate([piece["action",] for piece in corpus.pieces(corpus.episodes)]).ravel()
    finally:
        corpus.close()


@pytest.mark.parametrize("path", ["data.npz", "data.h5"])
@pytest.mark.parametrize(
    "markers",
    [
        {"terminations": ENDED, "truncations": TIMED_OUT},
        {"Terminated": ENDED * 1.0, "TRUNCATED": TIMED_OUT[:, None]},
        {"terminals": ENDED, "timeouts": TIMED_OUT, "truncated": TIMED_OUT, "dones": DONE},
        {"dones": DONE, "timeouts": TIMED_OUT},
        {"done": DONE, "infos/TimeLimit.truncated": TIMED_OUT},
        {"dones": ENDED, "episode_starts": FIRST},
        {"terminals": ENDED, "Done": DONE},
        {"is_terminal": ENDED, "is_first": FIRST, "isLast": DONE},
        {"episode_starts": FIRST, "time_outs": TIMED_OUT},
        {"terminal": ENDED, "episode_id": FIRST.cumsum()},
        {"terminals": ENDED, "episode_lengths": np.array([3, 2, 2])},
        {"terminals": ENDED, "timeouts": TIMED_OUT, "masks": ~ENDED, "success": ROWS == 1, "end_x": ROWS / 2},
    ],
    ids=" ".join,
)
def test_end_markers_are_read_under_their_usual_names(path, markers):
    steps = read(save(path, marked(**markers)))
    assert steps["observation"].ravel().tolist() == [0, 1, 2, 3, 5]
    assert steps["next_observation"].ravel().tolist() == [1, 2, 2, 4, 6]
    assert [np.flatnonzero(steps[name]).tolist() for name in ("terminated", "truncated")] == [[2], [3, 4]]


@pytest.mark.parametrize("names", ["obs acts rews next_obs", "State Action Reward NextState"])
def test_the_other_fields_are_read_under_their_usual_names(names):
    fields = arrays(next_observations=np.arange(1.0, 8)[:, None])
    expected = read(save("usual.npz", fields | {"states": np.zeros(3), "next_states": np.zeros(3)}))
    for usual, name in zip(
        ["observations", "actions", "rewards", "next_observations"], names.split(), strict=True
    ):
        fields[name] = fields.pop(usual)
    steps = read(save("other.npz", fields))
    assert len(steps["reward"]) == 7 and all(np.array_equal(steps[name], expected[name]) for name in expected)


def test_dones_alone_are_terminals_unless_they_look_like_a_time_limit():
    assert np.flatnonzero(read(save("free.npz", marked(dones=DONE)))["terminated"]).tolist() == [2, 4]
    with pytest.raises(ValueError, match=r"dones does not tell .* 2 episodes end after exactly 3 steps"):
        read(save("limited.npz", marked(dones=ROWS % 3 == 2)))


@pytest.mark.parametrize(
    ("markers", "problem"),
    [
        ({"terminals": ENDED, "Terminated": DONE}, "Terminated and terminals disagree .* row 4"),
        ({"terminals": DONE, "dones": ENDED}, "terminals and dones disagree"),
        ({"dones": FIRST, "episode_starts": FIRST}, "dones and episode_starts disagree"),
        ({"terminals": ENDED, "episode_over": DONE}, "episode_over may mark where episodes end"),
        ({"terminals": ENDED, "not_done": ~DONE}, "not_done may mark"),
        ({"terminals": ENDED, "zeit": TIMED_OUT}, "zeit may mark"),
        ({"terminals": ENDED, "episode_ends": np.array([3, 5, 7])}, "episode_ends has 3 rows"),
        ({"terminals": ENDED, "episode_lengths": np.array([3, 2])}, "episode_lengths does not add up"),
        ({"timeouts": TIMED_OUT}, "terminals is missing"),
        ({"terminals": ENDED, "Rewards": ROWS}, "rewards could be Rewards or rewards"),
    ],
)
def test_unknown_and_ambiguous_names_are_refused(markers, problem):
    with pytest.raises(ValueError, match=f"In data.npz, {problem}"):
        read(save("data.npz", marked(**markers)))


def test_a_time_limit_inside_a_minari_episode_is_refused():
    collect("set", env=Counter, steps=10)
    with h5py.File("set/data/main_data.hdf5", "a") as file:
        file["episode_1/truncations"][2] = True
    with pytest.raises(ValueError, match="episode_1/truncations is set before the episode's end"):
        read("set")


@pytest.mark.parametrize(
    ("low", "high", "bounds"),
    [
        (55.02, 64.9, (55, 65)),
        (-0.98, 0.995, (-1, 1)),
        (0.001, 0.4, (0, 0.4)),
        (-0.0031, -0.00207, (-0.0031, -0.00202)),
        (7, 7, (7, 7)),
    ],
)
def test_bounds_fit_the_data_in_each_dimension(low, high, bounds):
    space = spec_of(with_actions("data.npz", [[low, -300.0], [high, 100.0]])).action_space
    assert space.low.tolist() == [np.float32(bounds[0]), -300] and space.high[1] == 100
    assert np.float32(high) <= space.high[0] <= np.float32(bounds[1])


def test_spaces_fit_all_files_and_final_states():
    first, second = with_actions("a.npz", [[0.0], [1.0]]), with_actions("b.h5", [[4.0], [5.0]])
    assert spec_of(first, second).action_space == spaces.Box(0, 5, (1,))
    first, second = with_actions("a.npz", [1, 3]), with_actions("b.h5", [2, 2])
    assert spec_of(first, second).action_space == spaces.Discrete(3, start=1)
    chain = arrays(observations=ROWS, next_observations=ROWS + 1)
    assert spec_of(save("chain.npz", chain)).observation_space == spaces.Discrete(8)


@pytest.mark.parametrize("ids", [[0, 1, 3], [[0, 1], [1, 3]], [1, 10**12]])
def test_ids_with_gaps_need_an_env(ids):
    with pytest.raises(ValueError, match=r"actions has ids from .* but never 2\. Pass the env"):
        spec_of(with_actions("data.npz", ids))


def test_an_env_explains_gaps():
    data = stored(with_actions("data.npz", [0, 2], 2), env="MountainCar-v0", total_steps=1)
    assert fit(DQNModule(hidden_sizes=[4]), data).spec.action_space == spaces.Discrete(3)


def test_actions_a_little_beyond_the_bounds_are_clipped():
    path = with_actions("data.npz", [[-2.3], [1.0]])
    assert actions_under(spaces.Box(-2, 2, (1,)), path).tolist() == [-1, 0.5]


@pytest.mark.parametrize("kind", ["arrays", "minari"])
def test_actions_keep_their_units_under_other_bounds_or_are_refused(kind):
    if kind == "arrays":
        path = with_actions("data.npz", [[-2.0], [1.0], [2.0]], 3)
    else:
        path = collect("set", env="Pendulum-v1", steps=40, seed=0)
    assert actions_under(spaces.Box(-4, 4, (1,)), path) == pytest.approx(read(path)["action"].ravel() / 2)
    with pytest.raises(ValueError, match="far outside the bounds of Box"):
        actions_under(spaces.Box(-1, 1, (1,)), path)


def test_saved_replay_is_refused_under_other_bounds():
    data = small_data("Pendulum-v1", warmup_steps=64)
    fit(SACModule(hidden_sizes=[4]), data, Snapshot(dirpath="run", replay=True))
    with pytest.raises(ValueError, match=r"actions Box\(-2.*but the env has.*actions Box\(-1"):
        actions_under(spaces.Box(-1, 1, (1,)), "run")


def test_prefill_has_the_same_rules():
    fields = marked(observations=np.ones((7, 3)) * ROWS[:, None], terminated=ENDED, truncated=TIMED_OUT)
    data = small_data("Pendulum-v1", prefill=save("data.npz", fields), num_envs=1, total_steps=16)
    fit(SACModule(hidden_sizes=[4], batch_size=4), data, keep := KeepReplay())
    assert len(keep.replay) == 16 + 5
    data = small_data("Pendulum-v1", prefill=with_actions("degrees.npz", [[1.0], [90.0]], 3))
    with pytest.raises(ValueError, match=r"In degrees\.npz, actions holds 90 in row 1, far outside"):
        fit(SACModule(hidden_sizes=[4]), data)


def test_a_module_acts_within_the_data_and_keeps_its_bounds_on_other_data():
    wide = with_actions("wide.npz", [[55.0, 7], [65.0, 7]] * 4)
    module = fit(BEARModule(hidden_sizes=[4], batch_size=4), stored(wide, total_steps=2))
    chosen = module.predict(np.linspace(-9, 9, 20)[:, None])[0]
    assert (np.abs(chosen[:, 0] - 60) <= 5).all() and (chosen[:, 1] == 7).all()
    fit(module, stored(with_actions("narrow.npz", [[62.5, 7]] * 8), total_steps=4), keep := KeepReplay())
    assert module.spec.action_space.low.tolist() == [55, 7]
    assert (keep.replay.sample(2, np.random.default_rng(0))[0]["action",][..., 0] == 0.5).all()
    with pytest.raises(ValueError, match="far outside"):
        fit(module, stored(with_actions("other.npz", [[0.0, 7]] * 8), total_steps=6))


@pytest.mark.parametrize(
    ("module_class", "actions", "space"),
    [(SACModule, [[55.0], [65.0]], spaces.Box(-65, 65, (1,))), (DQNModule, [1, 3], spaces.Discrete(4))],
)
def test_a_resumed_run_keeps_the_spaces_that_an_older_rule_read_off(
    module_class, actions, space, monkeypatch
):
    path, settings = with_actions("data.npz", actions * 4), {"hidden_sizes": [4], "batch_size": 4}
    with monkeypatch.context() as older:
        older.setattr("rl_lightning.data.datasets.read_spaces._action_space", lambda datasets: space)
        fit(module_class(**settings), stored(path, total_steps=2), Snapshot(dirpath="run"))
    module = module_class(**settings)
    trainer(Snapshot(dirpath="run")).fit(module, stored(path, total_steps=4), ckpt_path="run/last.ckpt")
    assert module.updates == 4 and load("run/last.ckpt").spec.action_space == space


def point_elsewhere(path, name, how):
    with h5py.File(path, "a") as file, h5py.File("private.h5", "w") as other:
        other["values"] = values = file[name][:]
        values.tofile("private.bin")
        del file[name]
        if how == "link":
            file[name] = h5py.ExternalLink(str(Path("private.h5").absolute()), "values")
        elif how == "link by link":
            file["deep/down"] = h5py.ExternalLink(str(Path("private.h5").absolute()), "/")
            file[name] = h5py.SoftLink("/deep/down/values")
        elif how == "storage":
            file.create_dataset(name, values.shape, values.dtype, external="private.bin")
        elif how == "virtual":
            layout = h5py.VirtualLayout(values.shape, values.dtype)
            layout[:] = h5py.VirtualSource(other["values"])
            file.create_virtual_dataset(name, layout)
        else:
            file["deep/own"], file[name] = values, h5py.SoftLink("/deep/own")


@pytest.mark.parametrize("how", ["link", "link by link", "storage", "virtual", "within"])
@pytest.mark.parametrize("path", ["data.h5", "set/data/main_data.hdf5"])
def test_an_hdf5_file_is_not_followed_into_another(path, how):
    collect("set", env=Counter, steps=10) if "/" in path else save(path, arrays())
    rewards = read(path)["reward"]
    point_elsewhere(path, "episode_1/rewards" if "/" in path else "rewards", how)
    if how == "within":
        assert np.array_equal(read(path)["reward"], rewards)
        return
    with pytest.raises(ValueError, match="is kept in another file"):
        read(path)


def test_pickled_extras_and_markers_stay_pickled():
    traps = np.array([Trap()] * 7)
    assert len(read(save("extras.npz", arrays(notes=traps, infos=traps)))["reward"]) == 5
    with pytest.raises(ValueError, match="dones holds object values"):
        read(save("markers.npz", arrays(dones=traps)))
    assert not Path("unpickled").exists()


def rewrite_metadata(**changes):
    metadata = json.loads((path := Path("set/data/metadata.json")).read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in metadata.items() if value is not None}))


@pytest.mark.parametrize(
    "described",
    [
        {"id": "Trap-v0", "entry_point": "trap:make"},
        {"id": "trap:Trap-v0"},
        {"id": "trap.make"},
        {"id": "CartPole-v1", "entry_point": "trap:make"},
        {"id": "CartPole-v1", "additional_wrappers": [{"name": "x", "entry_point": "trap:make"}]},
    ],
)
def test_the_env_that_metadata_names_imports_nothing(described, monkeypatch):
    Path("trap.py").write_text("def make(): pass")
    monkeypatch.syspath_prepend(Path.cwd())
    collect("set", env="CartPole-v1", steps=20, seed=0)
    own = json.loads(Path("set/data/metadata.json").read_text())["rl_lightning"]
    for ours in (None, own | {"task": {"env": described["id"], "kwargs": {}}}):
        rewrite_metadata(env_spec=json.dumps(described), rl_lightning=ours)
        evaluation = Evaluation(episodes=1)
        evaluation.is_optional = True
        assert fit(DQNModule(hidden_sizes=[4]), stored(total_steps=1), evaluation).updates == 1
    rewrite_metadata(rl_lightning=None, action_space=None, data_format="arrow")
    with pytest.raises(ValueError, match="action_space is missing"):
        read("set")
    assert "trap" not in sys.modules


def test_metadata_does_not_choose_a_file_for_its_env_to_read():
    Path("private.txt").touch()
    collect("set", env="rl_lightning/Counter-v0", steps=20)
    described = {"id": "rl_lightning/Counter-v0", "kwargs": {"label": "private.txt"}}
    rewrite_metadata(env_spec=json.dumps(described), rl_lightning=None)
    assert fit(DQNModule(hidden_sizes=[4]), stored(total_steps=1)).task is None
    with pytest.raises(ValueError, match="may not choose files to read"):
        fit(DQNModule(hidden_sizes=[4]), stored(total_steps=1), Evaluation(episodes=1))
    module = fit(DQNModule(hidden_sizes=[4]), stored(total_steps=1, env_kwargs=described["kwargs"]))
    assert module.task["kwargs"] == described["kwargs"]
