"""The contexts of a minibatch by task, from the steps that a policy has flagged."""

import numpy as np
import pytest

from rl_lightning.core.contracts import TaskShape
from rl_lightning.data.replay.buffer import Replay


def contexts(flags, shape, capacity=100, piece=7):
    """Many draws of the numbers of one env's steps. Its episodes have five, and a second env flags all."""
    number, env = np.meshgrid(np.arange(len(flags)), np.arange(2), indexing="ij")
    block = {
        ("first",): number % 5 == 0,
        ("terminated",): number % 5 == 4,
        ("truncated",): number < 0,
        ("observation",): 1000 * env + number,
        ("reward",): number.astype("f"),
        ("flag",): np.array(flags, bool)[:, None] | (env == 1),
    }
    fields = {key: ((), rows.dtype) for key, rows in block.items()}
    replay = Replay(fields, num_envs=2, capacity=2 * capacity, gamma=1, per_task=shape).open()
    block |= {("valid",): number >= 0, ("next_observation",): block["observation",] + 1}
    for start in range(0, len(flags), piece):
        replay.add({key: rows[start : start + piece] for key, rows in block.items()})
    generator = np.random.default_rng(0)
    drawn = np.concatenate([replay.sample(2, generator)[0]["context", "observation"][0] for _ in range(200)])
    return drawn[drawn[:, 0] < 1000]


CYCLES = ([1] * 10 + [0] * 5) * 3


@pytest.mark.parametrize("piece", [1, 7, 45])
def test_steps_are_drawn_evenly_and_apart_from_the_latest_flagged_ones(piece):
    drawn = contexts(CYCLES, TaskShape(2, 12, 12, "flag", in_order=False), piece=piece)
    numbers, counts = np.unique(drawn, return_counts=True)
    assert numbers.tolist() == [23, 24, *range(30, 40)] and counts == pytest.approx([200] * 12, abs=50)
    assert (np.diff(drawn) == 1).mean() < 0.15


def test_steps_in_order_start_with_an_episode_and_pass_over_the_others():
    drawn = contexts(CYCLES, TaskShape(2, 7, 20, "flag"))
    assert np.unique(drawn, axis=0).tolist() == [
        [*range(15, 22)],
        [*range(20, 25), 30, 31],
        [*range(30, 37)],
    ]


@pytest.mark.parametrize(("recent", "expected"), [(7, [*range(35, 40), 33, 34]), (3, [37, 38, 39])])
def test_steps_in_order_start_with_the_next_episode_if_the_oldest_is_held_in_part(recent, expected):
    assert (contexts(CYCLES, TaskShape(2, recent, recent, "flag")) == expected).all()


def test_too_few_steps_are_gone_through_again():
    assert (contexts([1, 1, 1, 0], TaskShape(2, 5, 20, "flag")) == [0, 1, 2, 0, 1]).all()


@pytest.mark.parametrize(("unflagged", "expected"), [(2, {8, 9}), (10, {17, 18, 19})])
def test_steps_that_have_left_replay_are_never_drawn(unflagged, expected):
    drawn = contexts([1] * 10 + [0] * unflagged, TaskShape(2, 4, 3, "flag", in_order=False), capacity=4)
    assert set(drawn.flat) == expected
