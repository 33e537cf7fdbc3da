"""Replay that is saved a part at a time, against the replay in memory."""

import itertools
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st

from rl_lightning import DQNModule, R2D1Module, load
from rl_lightning.callbacks import Snapshot, snapshot
from rl_lightning.core.contracts import SequenceShape
from rl_lightning.core.specs import Spec
from rl_lightning.data.datasets import saved_replay as stored
from rl_lightning.data.replay import files, parts
from rl_lightning.data.replay.storage import Rows
from rl_lightning.envs.tasks import Counter
from tests.support.datasets import read
from tests.support.helpers import KeepReplay, fit, small_data, trainer
from tests.support.replay_reference import Judge, Stream, alphas, make, streams

FACTS = {"spec": Spec(Discrete(1), Discrete(1)).to_plain(), "task": None}
PROMISED = Path(__file__).parents[1] / "promises"


def all_rows(replay):
    return files._rows(replay.storage.tail, replay.storage.head - replay.storage.tail)


def cut(replay, stream, envs):
    replay.cut(np.array(envs))
    for env in envs:
        stream.now[env], stream.first[env] = stream.observe(None), True


def assert_is_the_same_but_cut(loaded, replay):
    rows, moved = all_rows(replay), all_rows(loaded)
    assert np.array_equal(rows.env, moved.env)
    has_priority = ~np.isnan(before := replay.priorities(rows))
    np.testing.assert_allclose(loaded.priorities(moved)[has_priority], before[has_priority], 1e-6, 1e-9)
    replay.cut(np.arange(replay.storage.num_envs))
    if replay.highest_priority() is not None:
        np.testing.assert_allclose(loaded.priorities(moved), replay.priorities(rows), 1e-6, 1e-9)
    assert loaded.can_sample() == replay.can_sample()
    if replay.can_sample():
        drawn = replay.sample(200, np.random.default_rng(2))[1]
        shifted = Rows(drawn.env, drawn.number + (loaded.storage.head - replay.storage.head)[drawn.env])
        expected, found = (
            each._view.read(at, each._hindsight, np.random.default_rng(3))
            for each, at in ((replay, drawn), (loaded, shifted))
        )
        for key in expected:
            assert np.array_equal(found[key], expected[key]), key


def assert_reads_as_data(path, replay):
    """Every row, with episodes that end where the replay's do."""
    storage, rows, dataset = replay.storage, all_rows(replay), stored.ReplayDataset(path)
    slots = storage.slots(*rows)
    with dataset.resources:
        dataset.open(None)
        pieces = [dataset.read_steps(index, 0, length) for index, length in enumerate(dataset.lengths)]
    ends = storage.fields["terminated",][slots] | storage.fields["truncated",][slots]
    assert (dataset.lengths.cumsum() - 1).tolist() == np.flatnonzero(ends).tolist()
    pixels = "observation", "pixels"
    expected = {
        ("action",): storage.fields["action",][slots],
        pixels: storage.observed(rows.env, storage.frames_of(slots))[pixels],
        ("next_observation", "pixels"): storage.observed(rows.env, storage.frames_of(slots, True))[pixels],
    }
    for key, values in expected.items() if pieces else ():
        assert np.array_equal(np.concatenate([piece[key] for piece in pieces]), values), key


events = st.lists(
    st.sampled_from([1, 2, 5, 17, "save", "save", "cut", "learn", "resume"]), min_size=4, max_size=14
)


@given(streams, events, st.sampled_from([None, SequenceShape(2, 3, 2)]), alphas, st.booleans())
def test_any_history_of_steps_cuts_saves_and_resumes_comes_back(stream, history, shape, alpha, hindsight):
    def fresh(length):
        options = {"sequences": shape, "alpha": alpha, "hindsight": (Judge(), 0.8) if hindsight else None}
        return make(stream, length * stream.num_envs, n_step=2, **options).open()

    replay, written, generator = fresh(14), [], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "_CHUNK_ROWS", 5)
        patch.setattr(parts, "_CHUNKS_PER_PART", 2)
        patch.setattr(stored, "_MOST_OPEN_PARTS", 2)
        for number, event in enumerate([3, "save", *history, "resume"]):
            path = Path(folder, f"replay-{number}.npz")
            if event in ("save", "resume"):
                written = files.save(replay, path, FACTS, written)
                for part in Path(folder, files.PARTS_FOLDER).glob("*"):
                    if part.name not in [each.name for each in written]:
                        part.unlink()
            if event == "resume":
                files.load(roomy := fresh(300), path)
                assert_is_the_same_but_cut(roomy, replay)
                assert_reads_as_data(path, replay)
                written = files.load(replay := fresh(12 + number % 5), path)
                cut(replay, stream, list(range(stream.num_envs)))
            elif event == "cut":
                cut(replay, stream, [number % stream.num_envs])
            elif event == "learn" and replay.can_sample():
                replay.reprioritize(replay.sample(8, generator)[1], 3 * generator.random(8))
            elif isinstance(event, int):
                replay.add(stream.collect(event))


def test_each_row_is_written_once_and_the_disk_holds_little_more_than_the_replay():
    stream, written, seen = Stream(0, 2), [], {}
    replay = make(stream, 100).open()
    for epoch in range(20):
        replay.add(stream.collect(10))
        written = files.save(replay, Path(f"replay-{epoch}.npz"), FACTS, written)
        seen |= {part.name: (part.stops - part.starts).sum() for part in written}
        if epoch == 10:
            written = files.load(replay := make(stream, 100).open(), Path("replay-10.npz"))
            cut(replay, stream, [0, 1])
    assert sum(seen.values()) == 400 and len(written) == 5


def run(total_steps, *callbacks, module=None, replay=None, env=Counter, flags=(), **data):
    pace = {"rollout_steps": 4, "warmup_steps": 16, "replay_ratio": 1, "steps_per_epoch": 24}
    path = "run/last.ckpt" if os.path.exists("run/last.ckpt") else None
    trainer(keep := KeepReplay(), *callbacks, Snapshot(dirpath="run", replay=replay), **dict(flags)).fit(
        module or DQNModule(n_step=1, batch_size=8, hidden_sizes=[8]),
        small_data(env, total_steps=total_steps, **pace | data),
        ckpt_path=path,
    )
    return keep.replay


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path("run", files.PARTS_FOLDER).glob("*")}


def test_a_resumed_run_has_its_replay_by_default_and_adds_to_its_files(notices):
    run(48)
    before = stamps()
    assert len(run(72)) == 72 and not notices
    assert len(before) == 2 and len(stamps()) == 3 and before.items() <= stamps().items()
    assert len(read("run")["reward"]) == 72
    held = len(run(200, replay_capacity=48))
    assert len(stamps()) == 3 and len(read("run")["reward"]) == held <= 48


@pytest.mark.parametrize("source", ["resumed", "prefilled"])
def test_envs_that_start_in_mid_episode_are_not_joined_to_stored_steps(source):
    staggered = {"env_kwargs": {"length": 1000}, "max_decorrelation_steps": 50}
    run(24, **staggered)
    if source == "prefilled":
        os.rename("run", "data")
        staggered |= {"prefill": "data", "seed": 1}
    run(48, **staggered)
    batch, _ = run(72, **staggered).sample(2000, np.random.default_rng(0))
    assert (batch["next_observation",] - batch["observation",] == [0, 0, 1]).all()


def test_replay_false_saves_none():
    run(24, replay=False)
    assert os.listdir("run") == ["last.ckpt"]


@pytest.mark.parametrize("survivors", range(3))
def test_a_crash_before_any_file_is_in_place_leaves_the_snapshot_before(survivors, monkeypatch):
    def crash(*paths, replace=os.replace):
        if next(calls) == survivors:
            raise SystemExit
        replace(*paths)

    run(48, replay_capacity=24)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        calls = itertools.count()
        patch.setattr(os, "replace", crash)
        run(72, replay_capacity=24)
    assert load("run/last.ckpt").env_steps == 48 and len(read("run")["reward"]) == 24
    assert len(run(56, replay_capacity=100)) == 24 + 8
    assert len(stamps()) == 2 and len(os.listdir("run")) == 3


def test_a_missing_or_damaged_part_is_named():
    run(24)
    (part,) = stamps()
    part.write_bytes(part.read_bytes()[:-50])
    with pytest.raises(ValueError, match=f"{part.name} is cut off.* move run/replay-.*npz away"):
        run(48)
    part.unlink()
    for attempt in (lambda: run(48), lambda: read("run")):
        with pytest.raises(ValueError, match=f"{part.name} is missing"):
            attempt()


@pytest.mark.parametrize(
    ("change", "burn_in"), [({"num_envs": 4}, 1), ({"env_kwargs": {"label": 3}}, 1), ({}, 2)], ids=str
)
def test_a_replay_that_was_not_asked_for_and_does_not_fit_is_left_out(change, burn_in, notices):
    def r2d1(burn_in):
        return R2D1Module(recurrent=4, sequence_length=2, burn_in=burn_in, batch_size=2)

    run(48, module=r2d1(1), env="rl_lightning/Counter-v0")
    assert len(run(96, module=r2d1(burn_in), env="rl_lightning/Counter-v0", **change)) == 48
    assert "replay is left out" in notices[0] and "starts empty" in notices[1]


@pytest.mark.parametrize(
    ("replay", "limit", "flags", "is_kept"),
    [
        (None, 1000, {}, False),
        (True, 1000, {}, True),
        (None, 10**9, {}, True),
        (None, 1000, {"max_time": {"seconds": 0.001}}, True),
    ],
)
def test_a_finished_runs_large_replay_is_removed_unless_it_was_asked_for(
    replay, limit, flags, is_kept, monkeypatch
):
    monkeypatch.setattr(snapshot, "_MOST_KEPT_REPLAY_BYTES", limit)
    run(48, replay=replay, flags=flags)
    assert (os.listdir("run") != ["last.ckpt"]) == is_kept


def test_with_no_room_for_a_replay_that_was_not_asked_for_the_run_is_saved_without(monkeypatch, notices):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    run(24)
    monkeypatch.setattr(files, "write_array", fill_the_disk)
    run(72)
    assert os.listdir("run") == ["last.ckpt"] and load("run/last.ckpt").env_steps == 72
    assert len(notices) == 1 and "no room for replay" in notices[0]


def test_saved_replay_prefills_another_run():
    run(48)
    fit(DQNModule(), small_data(Counter, prefill="run", total_steps=32), keep := KeepReplay())
    assert len(keep.replay) == 48 + 32


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stored_replay_of_each_version_resumes_and_is_saved_again(version):
    shutil.copytree(PROMISED / version / "replay", "run")
    played = [[7, step // 5, step % 5] for step in range(48)]
    assert read("run")["observation"].tolist() == played * 2
    priorities = files.read_index(next(Path("run").glob("replay-*.npz"))).priorities
    data = {"env": None, "replay_ratio": 0, "steps_per_epoch": 1000}
    replay = run(104, module=load("run/last.ckpt"), **data)
    rows = all_rows(replay)
    is_known, found = ~np.isnan(priorities), replay.priorities(rows.where(rows.number < 48))
    assert len(set(priorities[is_known])) > 5 and found[is_known] == pytest.approx(priorities[is_known])
    assert len(run(112, module=load("run/last.ckpt"), **data)) == 112
    assert read("run")["observation"][:48].tolist() == played
