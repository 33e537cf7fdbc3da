"""A replay that grows by `replay_window_step`."""

import numpy as np
import pytest
import torch

from rl_lightning import DQNModule
from rl_lightning.callbacks import Snapshot
from rl_lightning.core.contracts import SequenceShape
from rl_lightning.core.devices import CPU
from rl_lightning.data.replay.buffer import Replay
from rl_lightning.data.replay.on_device.buffer import DeviceReplay
from rl_lightning.data.replay.window import window_size
from tests.support.helpers import KeepReplay, fit, small_data, trainer
from tests.support.modules import Subject


@pytest.mark.parametrize("step", [1, 3, 10])
def test_it_holds_what_a_ring_would_that_grows_at_each_turn(step):
    ring, size, place = {}, step, 0
    for added in range(1, 200):
        ring[place], place = added, (place + 1) % size
        size += step * (place == 0)
        assert sorted(ring.values()) == list(range(1, added + 1))[-window_size(added, step) :]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("kind", "drawn"),
    [
        ({}, range(12, 20)),
        ({"alpha": 0.5}, range(12, 20)),
        ({"sequences": SequenceShape(0, 2, 1)}, range(13, 18)),  # Each needs a row before, and two after.
    ],
)
def test_dropped_rows_are_never_drawn(kind, drawn, on_device):
    counts = np.arange(20, dtype=np.float32)[:, None].repeat(2, 1)
    block = {(name,): counts for name in ("observation", "reward")}
    block |= {("first",): counts == 0, ("terminated",): counts < 0, ("truncated",): counts < 0}
    fields = {key: ((), rows.dtype.type) for key, rows in block.items()}
    replay = (DeviceReplay if on_device else Replay)(fields, num_envs=2, capacity=32, gamma=1, **kind)
    replay.open(*[CPU] * on_device).add(block | {("next_observation",): counts + 1, ("valid",): counts >= 0})
    replay.keep_newest(8)
    batch, _ = replay.sample(500, *[np.random.default_rng(0)] * (not on_device))
    assert len(replay) == 16 and torch.as_tensor(batch["observation",][0]).unique().tolist() == list(drawn)


def test_muzeros_window_grows_up_to_the_capacity_and_goes_on_after_resuming(tmp_path):
    def held(total_steps, **options):
        data = subject.data(total_steps=total_steps, replay_window_step=16, replay_capacity=60)
        snapshot = Snapshot(dirpath=tmp_path, replay=True)
        trainer(kept := KeepReplay(), snapshot).fit(subject.module(compiled=False), data, **options)
        return len(kept.replay)

    subject, last = Subject("MuZeroModule"), tmp_path / "last.ckpt"
    assert [held(64), held(104, ckpt_path=last)] == [32, 48]
    assert 48 < held(176, ckpt_path=last) <= 60


def test_what_cannot_work_is_refused():
    muzero = Subject("MuZeroModule")
    with pytest.raises(ValueError, match="Raise replay_window_step to at least 12"):
        fit(muzero.module(), muzero.data(replay_window_step=8))
    with pytest.raises(ValueError, match="would drop the prefill"):
        fit(DQNModule(), small_data(replay_window_step=8, prefill="."))
    with pytest.raises(ValueError, match="replay_window_step would do nothing"):
        fit(None, small_data(replay_window_step=8))
