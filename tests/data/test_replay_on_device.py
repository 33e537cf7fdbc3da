"""Replay on a device against the host's, and both against themselves after a save."""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from rl_lightning.compiler.recording import leaves_of
from rl_lightning.core.contracts import SequenceShape
from rl_lightning.core.devices import CPU
from rl_lightning.core.tensor_fields import to_host
from rl_lightning.data.replay import files, parts
from rl_lightning.data.replay.on_device.buffer import DeviceReplay
from rl_lightning.data.replay.storage import Rows
from tests.support.pretend_device import pretend
from tests.support.replay_reference import GAMMA, Judge, Stream, make, streams

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SHAPE = SequenceShape(burn_in=2, length=4, stride=2)


def rate(batch):
    return (batch["reward",] * batch["valid",]).sum(0) * (batch["action",][0] % 7 > 0)


kinds = st.fixed_dictionaries(
    {
        "n_step": st.integers(1, 4),
        "sequences": st.none()
        | st.builds(SequenceShape, st.integers(0, 4), st.integers(3, 5), st.integers(1, 3)),
        "alpha": st.sampled_from([None, 0.7]),
        "first_priorities": st.sampled_from([None, rate]),
    }
)
KINDS = {
    "uniform": {},
    "prioritised": {"n_step": 3, "alpha": 0.7},
    "sequences": {"n_step": 2, "sequences": SHAPE},
    "rated": {"sequences": SHAPE, "alpha": 0.7, "first_priorities": rate},
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def capacity_for(stream, kind, spare):
    least = sum(kind["sequences"]) + kind.get("n_step", 1) if kind.get("sequences") else 1
    return (least + spare) * stream.num_envs


def on_host(stream, capacity, **kind):
    """With room for every frame, it holds the very rows that a device does."""
    with mock.patch("rl_lightning.data.replay.storage._SPARE_FRAMES", 10):
        return make(stream, capacity, **kind).open()


def on_device(stream, capacity, device=CPU, compiled=False, **kind):
    replay = DeviceReplay(stream.fields(), num_envs=stream.num_envs, capacity=capacity, gamma=GAMMA, **kind)
    return replay.open(torch.device(device), compiled)


def tensors(block, device=CPU):
    return {key: torch.tensor(array, device=device) for key, array in block.items()}


def rows_at(replay, slots):
    return Rows(*(each.cpu().numpy() for each in replay.storage.rows_at(slots)))


def held(replay):
    tail, head = replay.storage.bounds()
    return Rows(np.arange(len(tail)).repeat(head - tail), np.concatenate([*map(np.arange, tail, head)]))


def assert_alike(host, device, stream):
    """They hold the same rows and priorities, and what the device draws is what the host would make of it."""
    assert np.array_equal(host.storage.bounds(), device.storage.bounds())
    priorities = host.priorities(held(host))
    np.testing.assert_allclose(device.priorities(held(host)), priorities, rtol=1e-5, atol=1e-5)
    assert (device.highest_priority() or 0) == pytest.approx(host.highest_priority() or 0, abs=1e-4)
    assert device.can_sample() == host.can_sample()
    if not host.can_sample():
        return
    batch, slots = device.sample(6, beta=0.5)
    batch, rows = to_host(batch), rows_at(device, slots)
    weights = np.ones(6) if host._draws_any_row else host._selector._tree.weights[host.storage.slots(*rows)]
    assert weights.all() and (rows.number < host.storage.head[rows.env]).all()
    expected = host._view.read(rows, None, None)
    expected["weight",] = np.sqrt(weights.min() / weights, dtype=np.float32)[None]
    assert batch.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(batch[key], values, rtol=1e-4, atol=1e-5, err_msg=str(key), strict=True)
    if host.is_prioritized:
        priorities = np.sin(rows.number + rows.env * 0.3 + stream.generator.random(), dtype=np.float32) * 9
        host.reprioritize(rows, priorities)
        device.reprioritize(slots, torch.tensor(priorities))


def run_side_by_side(stream, host, device, steps, rounds):
    for _ in range(rounds):
        block = stream.collect(steps)
        host.add(block)
        device.add(tensors(block, device.storage.device))
        assert_alike(host, device, stream)
        if stream.generator.random() < 0.2:
            envs = np.flatnonzero(stream.generator.random(stream.num_envs) < 0.6)
            host.cut(envs), device.cut(envs)
            assert_alike(host, device, stream)


@settings(max_examples=50)
@given(streams, kinds, st.integers(0, 9), st.integers(1, 12))
def test_it_is_like_the_hosts_through_wrapping_holes_and_cuts(stream, kind, spare, steps):
    capacity = capacity_for(stream, kind, spare)
    host, device = on_host(stream, capacity, **kind), on_device(stream, capacity, **kind)
    run_side_by_side(stream, host, device, steps, rounds=2 + 3 * host.storage.length // steps)


@each_kind
@pytest.mark.parametrize(
    "place", ["compiled", "pretend cuda", "pretend mps", pytest.param("compiled cuda", marks=needs_cuda)]
)
def test_it_is_like_the_hosts_on_each_device_and_when_returns_change(place, kind, no_kernels):
    how, _, name = place.partition(" ")
    stream = Stream(1, 3, end_rate=0.15, hole_rate=0.1)
    with pretend(name) if how == "pretend" else contextlib.nullcontext():
        host, device = (
            on_host(stream, 45, **kind),
            on_device(stream, 45, name or CPU, how == "compiled", **kind),
        )
        for n_step, gamma in [(kind.get("n_step", 1), GAMMA), (2, 0.5), (2, 0.8)]:
            host.set_returns(n_step, gamma), device.set_returns(n_step, gamma)
            run_side_by_side(stream, host, device, steps=2, rounds=7)
        files.save(device, Path("replay.npz"), {})
        files.load(loaded := on_device(stream, 45, name or CPU, **kind), Path("replay.npz"), goes_on=True)
        loaded.set_returns(n_step, gamma)
        assert_alike(host, loaded, stream)
    programs = [program for _, program in (*device._adding.values(), *device._sampling.values())]
    assert [program.executable is not None for program in programs] == [how == "compiled"] * 2


def one_round(replay, block, beta):
    replay.add(block)
    batch, slots = replay.sample(4, beta)
    if replay.is_prioritized:
        replay.reprioritize(slots, batch["reward",][0])


class Launches(TorchDispatchMode):
    """Counts operations, and refuses any that touches the host's memory."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        assert all(each.is_meta for each in leaves_of((args, kwargs, result)) if torch.is_tensor(each))
        self.count += not operation.is_view
        return result


@pytest.mark.parametrize(
    ("name", "most"), [("uniform", 80), ("prioritised", 125), ("sequences", 200), ("rated", 250)]
)
def test_a_round_reads_no_value_sends_none_and_takes_few_operations(name, most):
    stream = Stream(0, 3)
    replay, block = on_device(stream, 60, "meta", **KINDS[name]), tensors(stream.collect(2), "meta")
    one_round(replay, block, 0.4)
    with Launches() as launches:
        one_round(replay, block, 0.5)
    assert launches.count <= most


@needs_cuda
@each_kind
@pytest.mark.parametrize("compiled", [False, True])
def test_a_round_never_waits_for_a_real_gpu(kind, compiled):
    stream = Stream(0, 3, end_rate=0.1)
    replay, block = on_device(stream, 60, "cuda", compiled, **kind), tensors(stream.collect(8), "cuda")
    try:
        for number in range(12):
            torch.cuda.set_sync_debug_mode("error" if number > 5 else "default")  # Capturing waits.
            one_round(replay, block, 1 / (1 + number))
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_each_row_is_drawn_equally_often_though_envs_hold_different_numbers():
    stream = Stream(0, 3, hole_rate=0.5)
    replay = on_device(stream, 60)
    replay.add(tensors(stream.collect(12)))
    actions = sorted(step["action",] for steps in stream.steps for step in steps)
    drawn, counts = replay.sample(1000 * len(actions))[0]["action",].unique(return_counts=True)
    assert len({len(steps) for steps in stream.steps}) > 1
    assert drawn.tolist() == actions and 880 < counts.min() <= counts.max() < 1120


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_among_a_million_priorities_small_ones_keep_their_odds_behind_a_large_one(device):
    flags = {(name,): ((), bool) for name in ("first", "terminated", "truncated")}
    replay = DeviceReplay(
        flags | {("reward",): ((), np.float32)}, num_envs=1024, capacity=2**20, gamma=1, alpha=1
    )
    replay.open(torch.device(device))
    off = torch.zeros(1024, 1024, dtype=torch.bool, device=device)
    replay.add(dict.fromkeys(flags, off) | {("reward",): off.float(), ("valid",): ~off})
    slots = torch.arange(2**20, device=device)
    # Beside the first, each of the others is below the resolution of float32.
    replay.reprioritize(slots, torch.where(slots == 0, 2.0**26, 1.0 + slots % 2 * 2))
    drawn = torch.cat([replay.sample(33_000)[1].clone() for _ in range(10)])
    small = drawn[drawn > 0]
    assert len(small) == pytest.approx(10_000, abs=20)
    assert (small % 2).float().mean().item() == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_priority_that_is_not_finite_breaks_no_draw_and_is_reported_later(value):
    stream = Stream(0, 2)
    replay = on_device(stream, 20, alpha=0.5)
    for priority in (value, 1.0):
        replay.add(tensors(stream.collect(2)))
        replay.reprioritize(replay.sample(3)[1], torch.tensor([1.0, priority, 2.0]))
    with pytest.raises(FloatingPointError, match="NaN or infinite"):
        replay.require_finite_priorities()


@contextlib.contextmanager
def index_path():
    """With chunks so small that there are several of them, and several parts."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(parts, _CHUNK_ROWS=9, _CHUNKS_PER_PART=2),
    ):
        yield Path(folder, "replay.npz")


@given(streams, kinds, st.integers(0, 9), st.integers(0, 9))
def test_each_loads_what_the_other_has_saved_into_any_capacity(stream, kind, spare, later_spare):
    capacity, later = (capacity_for(stream, kind, each) for each in (spare, later_spare))
    host, device = on_host(stream, capacity, **kind), on_device(stream, capacity, **kind)
    run_side_by_side(stream, host, device, steps=7, rounds=4)
    new_host, new_device = on_host(stream, later, **kind), on_device(stream, later, **kind)
    for saved, loaded in ((host, new_device), (device, new_host)):
        with index_path() as path:
            files.save(saved, path, {})
            files.load(loaded, path)
    assert len(new_host) and len(new_device)
    assert_alike(new_host, new_device, stream)
    run_side_by_side(stream, new_host, new_device, steps=2, rounds=3)


def test_a_file_holds_each_observation_once():
    stream = Stream(0, 2)
    replay = on_device(stream, 40)
    replay.add(tensors(stream.collect(20)))
    (part,) = files.save(replay, Path("replay.npz"), {})
    number = sorted(replay.fields).index(("observation", "pixels"))
    assert len(np.load(Path(files.PARTS_FOLDER, part.name))[f"0/{number}"]) == 40 + 2


def train(replay, blocks, learns=True):
    """The minibatches of some rounds, each of which is seeded by its block."""
    seen = []
    for block in blocks:
        is_on_device, seed = isinstance(replay, DeviceReplay), abs(int(block["action",].sum()))
        replay.add(tensors(block) if is_on_device else block)
        if learns and replay.can_sample():
            torch.manual_seed(seed)
            batch, rows = replay.sample(5, *() if is_on_device else (np.random.default_rng(seed),), 0.5)
            if replay.is_prioritized:
                replay.reprioritize(rows, batch["reward",].sum(0) * (batch["action",][0] % 3 > 0))
            seen.append({key: np.asarray(values).copy() for key, values in batch.items()})
    return seen


@settings(max_examples=40)
@given(streams, kinds, st.sampled_from(["host", "hindsight", "device"]), st.integers(0, 20), st.booleans())
def test_where_the_envs_go_on_it_gives_the_minibatches_of_a_run_that_never_stopped(
    stream, kind, place, spare, has_learned
):
    def fresh():
        capacity = capacity_for(stream, kind, spare)
        if place == "device":
            return on_device(stream, capacity, **kind)
        return make(
            stream, capacity, **kind, hindsight=(Judge(), 0.8) if place == "hindsight" else None
        ).open()

    unbroken, resumed, written = fresh(), fresh(), []
    blocks = [stream.collect(3) for _ in range(4)]
    train(unbroken, blocks, has_learned), train(resumed, blocks, has_learned)
    with index_path() as path:
        for number in range(3):
            index = path.with_stem(f"replay-{number}")
            files.save(resumed, index, {}, written)
            written = files.load(resumed := fresh(), index, goes_on=True)
            blocks = [stream.collect(3) for _ in range(4)]
            np.testing.assert_equal(train(resumed, blocks), train(unbroken, blocks))
