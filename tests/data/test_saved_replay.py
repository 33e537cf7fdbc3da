"""Replay that outlives its run."""

import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from rl_lightning import DQNModule, R2D1Module, load
from rl_lightning.callbacks import Snapshot
from rl_lightning.data.replay import files, parts
from rl_lightning.data.replay.buffer import Replay
from rl_lightning.data.replay.stacks import Stack
from rl_lightning.envs.tasks import Counter
from tests.support.helpers import KeepReplay, fit, small_data, small_ppo, trainer


def saved(replay):
    files.save(replay, Path("replay.npz"), {})
    return Path("replay.npz")


def test_frames_are_saved_once_and_neither_saving_nor_loading_doubles_memory(monkeypatch):
    def fresh():
        fields = {(name,): ((), bool) for name in ("first", "terminated", "truncated")}
        fields |= {("observation",): ((4, 84, 84), np.uint8), ("reward",): ((), np.float32)}
        return Replay(
            fields, num_envs=1, capacity=4000, gamma=1, stacks={("observation",): Stack(4, 1)}
        ).open()

    frames = np.random.default_rng(0).integers(256, size=(4004, 84, 84), dtype=np.uint8)
    stacks = np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0), -1, 1)[:, None]
    block = {(name,): np.zeros((4000, 1), bool) for name in ("first", "terminated", "truncated", "reward")}
    first, second = fresh(), fresh()
    first.add(
        block
        | {("observation",): stacks[:-1], ("next_observation",): stacks[1:], ("valid",): ~block["first",]}
    )
    monkeypatch.setattr(parts, "_CHUNK_BYTES", 2**20)
    tracemalloc.start()
    files.load(second, saved(first))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    size = sum(path.stat().st_size for path in Path().rglob("*.npz"))
    assert peak < first.nbytes / 4 and size < 1.15 * frames.nbytes and len(second) == 4000


def run(total_steps, folder="run", module=None, resumes=True, **settings):
    module = module or DQNModule(n_step=3, batch_size=8, hidden_sizes=[8])
    pace = {"rollout_steps": 4, "warmup_steps": 16, "replay_ratio": 3, "steps_per_epoch": 24}
    data = small_data(Counter, env_kwargs={"length": 1000}, total_steps=total_steps, **pace | settings)
    path = Path(folder, "last.ckpt")
    callbacks = (keep := KeepReplay()), Snapshot(dirpath=folder, replay=True)
    trainer(*callbacks).fit(module, data, ckpt_path=path if resumes and path.exists() else None)
    return module, keep.replay


def test_it_survives_three_resumes_from_a_moved_folder_with_no_transition_across_a_seam(notices):
    for attempt in range(4):
        module, replay = run(40 * (attempt + 1), f"run {attempt}", prioritized=True)
        assert len(replay) == module.env_steps and module.updates == (module.env_steps - 16) * 3 // 8
        assert len(list(Path(f"run {attempt}").iterdir())) == 3
        shutil.move(f"run {attempt}", f"run {attempt + 1}")
    batch, _ = replay.sample(20_000, np.random.default_rng(0))
    (label, _, step), (next_label, _, next_step) = batch["observation",][0].T, batch["next_observation",][0].T
    assert len(set(label)) == 4 * 2 and (label == next_label).all()
    assert (next_step == np.minimum(step + 3, 20)).all() and (batch["discount",] > 0).all()
    assert not notices


def test_settings_that_change_on_resuming_take_effect():
    first, _ = run(40)
    module, replay = run(
        80, module=DQNModule(n_step=1, batch_size=8, hidden_sizes=[8]), replay_capacity=60, replay_ratio=8
    )
    batch, _ = replay.sample(2000, np.random.default_rng(0))
    assert len(replay) == 60 and module.updates == first.updates + 40
    assert ((batch["next_observation",] - batch["observation",])[..., 2] == 1).all()


def test_settings_that_cannot_are_refused():
    def r2d1(burn_in):
        return R2D1Module(recurrent=4, sequence_length=2, burn_in=burn_in, batch_size=2)

    run(40, module=r2d1(1))
    with pytest.raises(ValueError, match=r"num_envs=2, but this run has num_envs=4.*move the file away"):
        run(80, module=r2d1(1), num_envs=4)
    with pytest.raises(ValueError, match=r"'burn_in': 1.*'burn_in': 2"):
        run(80, module=r2d1(2))
    assert len(run(80, module=r2d1(1))[1]) == 80


def test_a_missing_file_is_a_warning_and_a_damaged_one_an_error(notices):
    run(40)
    (path,) = Path("run").glob("replay-*.npz")
    whole = path.read_bytes()
    at = zipfile.ZipFile(path).getinfo("truncated.npy").header_offset - 1
    for damaged in (whole[:-50], whole[:at] + b"\x07" + whole[at + 1 :], b""):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{path.name} is cut off, corrupt"):
            run(80)
    path.unlink()
    assert len(run(80)[1]) == 40
    assert "is not in run" in notices[0] and "starts empty" in notices[1]


def test_a_new_run_sets_the_earlier_runs_replay_aside_with_its_checkpoint():
    run(40), run(24, resumes=False)
    assert load("run/earlier-1/last.ckpt").env_steps == 40 and len(run(48, "run/earlier-1")[1]) == 48


def test_it_is_refused_where_there_is_nothing_to_save():
    with pytest.raises(ValueError, match="PPOModule has no replay"):
        fit(small_ppo(), None, Snapshot(replay=True))
    with pytest.raises(ValueError, match="saves nothing"):
        Snapshot(mode="none", replay=True)
