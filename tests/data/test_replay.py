"""Replay against a plain list of everything that was ever added."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_lightning.core import cgroups
from rl_lightning.core.contracts import SequenceShape, TaskShape
from rl_lightning.data.replay.buffer import Replay
from rl_lightning.data.replay.stacks import Stack, find_stack
from rl_lightning.data.replay.storage import Rows
from rl_lightning.data.replay.sum_tree import SumTree
from rl_lightning.datamodules.memory_limits import require_memory
from tests.support.replay_reference import GAMMA, Judge, Stream, alphas, make, streams

LEAVES = [("observation", name) for name in ("pixels", "achieved_goal", "desired_goal")] + [("action_mask",)]


def successor(key):
    return (f"next_{key[0]}", *key[1:])


def fill_and_sample(stream, replay, steps):
    """Minibatches from between the writes, until the rings have wrapped twice."""
    generator = np.random.default_rng(0)
    while min(map(len, stream.steps)) < 3 * replay.storage.length:
        replay.add(stream.collect(steps))
        assert len(replay) <= replay.storage.size
        if replay.can_sample():
            batch, rows = replay.sample(4, generator)
            replay.reprioritize(rows, generator.random(4))
            for column, (env, number) in enumerate(zip(*rows, strict=True)):
                assert number >= len(stream.steps[env]) - replay.storage.length
                yield {key: field[:, column] for key, field in batch.items()}, env, number


@settings(max_examples=80, deadline=None)
@given(streams, st.integers(1, 14), st.integers(1, 20), st.integers(1, 5), alphas, st.booleans())
def test_transitions_match_a_plain_list(stream, length, steps, n_step, alpha, hindsight):
    options = {"n_step": n_step, "alpha": alpha, "hindsight": (Judge(), 0.8) if hindsight else None}
    replay = make(stream, length * stream.num_envs, **options).open()
    seen = 0
    for sample, env, number in fill_and_sample(stream, replay, steps):
        goal = sample["observation", "desired_goal"][0]
        ahead = stream.rest_of_episode(env, number, goal if hindsight else None)[:n_step]
        for key in [*LEAVES, ("action",), ("first",)]:
            assert np.array_equal(sample[key][0], ahead[0][key]), key
        for key in [*map(successor, LEAVES), ("terminated",), ("truncated",)]:
            assert np.array_equal(sample[key][0], ahead[-1][key]), key
        total = sum(GAMMA**index * step["reward",] for index, step in enumerate(ahead))
        assert sample["reward",][0] == pytest.approx(total, abs=1e-5)
        assert sample["discount",][0] == pytest.approx(0 if ahead[-1]["terminated",] else GAMMA ** len(ahead))
        seen += 1
    assert seen


@settings(max_examples=80, deadline=None)
@given(
    streams,
    st.builds(SequenceShape, st.integers(0, 4), st.integers(2, 5), st.integers(1, 2))
    | st.just(SequenceShape(2, 5, 3)),
    st.integers(1, 9),
    st.integers(1, 3),
    alphas,
    st.booleans(),
)
def test_sequences_match_a_plain_list(stream, shape, steps, n_step, alpha, hindsight):
    options = {"n_step": n_step, "alpha": alpha, "hindsight": (Judge(), 0.8) if hindsight else None}
    capacity = (sum(shape) + n_step + steps % 3) * stream.num_envs
    replay = make(stream, capacity, sequences=shape, **options).open()
    for sample, env, number in fill_and_sample(stream, replay, steps):
        goal = sample["observation", "desired_goal"][shape.burn_in] if hindsight else None
        before, ahead = stream.episode_before(env, number, goal), stream.rest_of_episode(env, number, goal)
        assert len(before) % shape.stride == 0
        padding = max(shape.burn_in - len(before), 0)
        start = max(len(before) - shape.burn_in, 0)
        episode = before + ahead
        span = shape.burn_in + shape.length + n_step
        real = episode[start : start + span - padding]
        after = span - padding - len(real)
        assert sample["valid",].tolist() == [False] * padding + [True] * len(real) + [False] * after
        assert np.array_equal(sample["state", "hidden"][0], real[0]["state", "hidden"] * (start > 0))
        assert sample["first",].tolist() == [place <= padding and not start for place in range(span)]
        for index, step in enumerate(real):
            for key in [*LEAVES, ("action",), ("reward",), ("terminated",), ("truncated",)]:
                assert np.array_equal(sample[key][padding + index], step[key]), key
            for name in ("action", "reward"):
                expected = episode[start + index - 1][name,] if start + index else 0
                assert sample[f"previous_{name}",][padding + index] == expected
        if after:
            assert real[-1]["terminated",] or real[-1]["truncated",], "only an episode's end cuts a sequence"
            for key in LEAVES:
                assert np.array_equal(sample[key][span - after], real[-1][successor(key)]), key


def test_every_step_of_every_episode_is_in_the_trained_part_of_a_sequence():
    stream, shape = Stream(0, 2, end_rate=0.15), SequenceShape(burn_in=3, length=4, stride=2)
    replay = make(stream, 400, sequences=shape, n_step=2).open()
    replay.add(stream.collect(60))
    batch, _ = replay.sample(2000, np.random.default_rng(0))
    trained = set(batch["action",][3:7][batch["valid",][3:7]].tolist())
    assert {step["action",] for steps in stream.steps for step in steps[:-6]} <= trained


def test_a_full_replay_holds_its_capacity_and_draws_each_row_equally_often():
    stream = Stream(0, 3, end_rate=0.01, hole_rate=0.3)
    replay = make(stream, 60).open()
    for _ in range(20):
        replay.add(stream.collect(5))
    counts = Counter(replay.sample(60_000, np.random.default_rng(0))[0]["action",][0].tolist())
    assert counts.keys() == {step["action",] for steps in stream.steps for step in steps[-20:]}
    assert 880 < min(counts.values()) <= max(counts.values()) < 1120


def test_priorities_set_the_odds_and_the_weights():
    stream = Stream(0, 1)
    replay, generator = make(stream, 8, alpha=0.5).open(), np.random.default_rng(0)
    replay.add(stream.collect(3))
    replay.reprioritize(Rows(np.zeros(3, int), np.arange(3)), np.array([1.0, 4.0, 16.0]))
    replay.add(stream.collect(1))  # It gets the highest priority so far.
    batch, rows = replay.sample(1100, generator, beta=0.5)
    assert np.bincount(rows.number).tolist() == pytest.approx([100, 200, 400, 400], abs=1)
    assert batch["weight",][0] == pytest.approx(np.array([1, 0.5**0.5, 0.5, 0.5])[rows.number], rel=1e-5)


def test_a_late_priority_for_an_overwritten_row_is_dropped():
    stream = Stream(0, 1)
    replay, generator = make(stream, 4, alpha=1.0).open(), np.random.default_rng(0)
    replay.add(stream.collect(4))
    replay.add(stream.collect(1))
    replay.reprioritize(Rows(np.zeros(2, int), np.array([0, 1])), np.array([1000.0, 5.0]))
    numbers = replay.sample(800, generator)[1].number
    assert np.bincount(numbers).tolist() == pytest.approx([0, 500, 100, 100, 100], abs=1)


def test_new_sequences_get_their_first_priorities_from_the_module():
    stream, shape = Stream(0, 1), SequenceShape(burn_in=0, length=2, stride=2)
    options = {"sequences": shape, "alpha": 1.0, "first_priorities": lambda batch: batch["action",][0] * 1.0}
    replay = make(stream, **options).open()
    replay.add(stream.collect(7))
    starts = replay.sample(900, np.random.default_rng(0))[0]["action",][0]
    assert Counter(starts.tolist()) == pytest.approx({1: 100, 3: 300, 5: 500}, abs=1)


def test_after_a_million_priority_updates_only_filled_rows_are_drawn():
    stream, generator = Stream(0, 2), np.random.default_rng(0)
    replay = make(stream, 5000, alpha=1.0).open()
    replay.add(stream.collect(300))
    for _ in range(1000):
        _, rows = replay.sample(1000, generator)
        replay.reprioritize(rows, 10 ** generator.uniform(-12, 12, 1000) * generator.integers(2, size=1000))
    batch, rows = replay.sample(100_000, generator)
    assert rows.number.max() < 300 and batch["action",].min() > 0
    assert np.isfinite(batch["weight",]).all() and batch["weight",].min() > 0
    with pytest.raises(FloatingPointError, match="priority is NaN"):
        replay.reprioritize(rows, np.full(100_000, np.nan))


def test_the_very_ends_of_the_sum_tree_are_filled_leaves():
    tree = SumTree(3000)
    tree.attach({key: np.zeros(*form) for key, form in tree.forms.items()})
    tree.set(np.array([40, 1100, 1101]), np.array([0.1, 1e9, 0.2]))
    assert tree.find(np.array([0.0, 0.5, 1.0])).tolist() in ([40, 1100, 1101], [40, 1100, 1100])


def test_four_in_five_goals_are_replaced_by_any_later_one_alike():
    stream = Stream(0, 1)
    replay = make(stream, hindsight=(Judge(), 0.8)).open()
    replay.add(stream.collect(4))
    batch, rows = replay.sample(80_000, np.random.default_rng(0))
    goals = batch["observation", "desired_goal"][0, rows.number == 0, 0].tolist()
    shares = {goal: count / len(goals) for goal, count in Counter(goals).items()}
    later = [step["next_observation", "achieved_goal"][0] for step in stream.steps[0]]
    original = stream.steps[0][0]["observation", "desired_goal"][0]
    assert shares == pytest.approx(dict.fromkeys([original, *later], 0.2), abs=0.015)


@pytest.mark.parametrize(
    "stack", [Stack(4, 1), Stack(3, 3), Stack(4, 1, is_last_axis=True), Stack(2, 3, is_last_axis=True)]
)
def test_stacks_are_recognised_by_how_they_slide(stack):
    frames = list(np.random.default_rng(0).random((9, *stack.frame_shape((6, 6, 6)))))
    axis = -1 if stack.is_last_axis else 0
    stacks = [np.concatenate(frames[start : start + stack.depth], axis) for start in range(5)]
    assert find_stack(list(itertools.pairwise(stacks))) == stack
    assert find_stack(list(zip(stacks, stacks[::-1], strict=True))) is None
    assert find_stack([(stacks[0] * 0, stacks[0] * 0)]) is None


def test_the_limits_of_a_job_count_as_well_as_the_machines_memory(tmp_path, monkeypatch):
    files = {
        "own": "0::/slurm/job/step\n",
        "slurm/job/memory.max": "9000000",
        "slurm/job/memory.current": "3000000",
        "slurm/job/memory.stat": "anon 2000000\ninactive_file 1000000\n",
        "slurm/job/step/memory.max": "max",
        "slurm/job/step/memory.current": "3000000",
        "slurm/job/step/memory.stat": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN", tmp_path / "own")
    require_memory(7_000_000, 1000, ranks_per_machine=1)
    with pytest.raises(ValueError, match=r"needs 7,000,000 bytes .* 3,500,000 bytes .* 2 ranks.* under 500,"):
        require_memory(7_000_000, 1000, ranks_per_machine=2)


@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 7), st.integers(0, 99))
def test_a_minibatch_by_task_has_each_tasks_own_steps_and_recent_context(steps, tasks, context, seed):
    number, env = np.meshgrid(np.arange(steps), np.arange(3), indexing="ij")
    block = {(name,): number < 0 for name in ("terminated", "truncated")} | {("first",): number == 0}
    block |= {("observation",): 100 * env + number, ("reward",): number.astype("f")}
    fields = {key: ((), rows.dtype) for key, rows in block.items()}
    replay = Replay(
        fields, num_envs=3, capacity=60, gamma=1, per_task=TaskShape(tasks, context, recent=9)
    ).open()
    replay.add(block | {("valid",): number >= 0, ("next_observation",): block["observation",] + 1})
    batch, _ = replay.sample(3 * tasks, np.random.default_rng(seed))
    own, around = (batch[key].reshape(tasks, -1) for key in [("observation",), ("context", "observation")])
    assert (own // 100 == own[:, :1] // 100).all() and (around // 100 == own[:, :1] // 100).all()
    assert len(set(own[:, 0] // 100)) == min(tasks, 3) and (around % 100 >= steps - 9).all()
    assert (own % 100 >= steps - 20).all() and (np.diff(around[:, : min(context, steps)]) == 1).all()


@settings(max_examples=60, deadline=None)
@given(st.integers(0, 99), st.integers(1, 40), st.integers(1, 6), st.sampled_from([0.05, 0.5, 1.0]))
def test_a_lone_envs_quick_way_of_storing_leaves_the_very_same_rings(seed, length, steps, end_rate):
    stream = Stream(seed, 1, end_rate=end_rate, hole_rate=0.02)
    quick, plain = (make(stream, length).open().storage for _ in range(2))
    plain._extend = lambda piece: None
    for _ in range(30):
        for piece in quick.pieces(stream.collect(steps)):
            np.testing.assert_equal(tuple(quick.add(piece)), tuple(plain.add(piece)))
        for name in (
            "head",
            "tail",
            "_frames_head",
            "_opening",
            "step",
            "_frame",
            "_hop",
            "fields",
            "_frames",
        ):
            np.testing.assert_equal(getattr(quick, name), getattr(plain, name), name)
