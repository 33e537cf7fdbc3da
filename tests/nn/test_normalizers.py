"""Running statistics have float64's accuracy on every device, MPS included."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from rl_lightning.nn.normalizers import RewardNormalizer, RunningMoments, RunningSpread
from tests.support.helpers import are_identical
from tests.support.losses import column
from tests.support.pretend_device import pretend


@given(st.lists(st.lists(st.floats(-1e4, 1e4, width=32), max_size=6), min_size=1, max_size=5))
def test_running_moments_equal_those_of_all_rows(batches):
    moments = RunningMoments(())
    for batch in batches:
        moments.update(tensor(batch), alone)
    rows = [value for batch in batches for value in batch]
    assert moments.count == len(rows)
    assert moments.state_dict()["mean"].item() == pytest.approx(np.mean(rows) if rows else 0, abs=1e-6)
    assert moments.state_dict()["variance"].item() == pytest.approx(np.var(rows) if rows else 1, abs=1e-5)


def test_rewards_are_scaled_by_returns_that_carry_over_rollouts_but_not_episodes():
    normalizer = RewardNormalizer()
    normalizer(column(4.0, 2.0), column(True, False), column(True, True), 0.5, alone)
    scaled = normalizer(
        column(1.0, 0.0, 8.0), column(False, False, True), column(True, False, True), 0.5, alone
    )
    assert_close(scaled, column(1.0, 0.0, 8.0) / float(np.std([4, 4, 3, 8])))


def test_the_spread_ignores_outliers_and_blanks():
    values = torch.cat([torch.arange(100.0), torch.tensor([1e6, -1e6])])
    assert float(RunningSpread(0.5)(values, values > -1)) == (95 - 5) / 2


@pytest.fixture(params=["cpu", "cuda", "mps"])
def device(request):
    with contextlib.nullcontext() if request.param == "cpu" else pretend(request.param):
        yield request.param


def alone(sums):
    return sums


def stored(count, mean, variance):
    statistics = {"count": count, "mean": mean, "variance": variance}
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in statistics.items()}


def on_the_cpu(moments):
    return {name: value.cpu() for name, value in moments.state_dict().items()}


def test_single_rows_still_count_after_a_billion(device):
    moments = RunningMoments(()).to(device)
    moments.load_state_dict(stored(1e9 + 1, 1000, 1))
    for _ in range(10):
        moments.update(torch.tensor([1002.0], device=device), alone)
    total = 1e9 + 11
    expected = stored(total, 1000 + 20 / total, (total + 30) / total - (20 / total) ** 2)
    assert moments.count == 10**9 + 11
    assert_close(on_the_cpu(moments), expected, rtol=1e-14, atol=0)


def test_a_small_spread_far_from_zero(device):
    rows, moments = 1e4 + 0.01 * torch.randn(100, 3), RunningMoments((3,)).to(device)
    for part in rows.to(device).split([1, 0, 40, 59]):
        moments.update(part, alone)
    variance, mean = torch.var_mean(rows.double(), 0, correction=0)
    assert_close(on_the_cpu(moments), stored(100, mean.tolist(), variance.tolist()), rtol=1e-9, atol=0)
    assert_close(moments(rows.to(device)).cpu(), (rows - mean.float()) / (variance + 1e-8).sqrt().float())


def test_no_digit_is_lost_in_moving_casting_or_loading(device):
    state = stored(2**53 - 1, [1 / 3, -1e-50], [1e50 / 7, 0])
    first, second = RunningMoments((2,)), RunningMoments((2,))
    first.load_state_dict(state)
    second.load_state_dict(first.to(device).float().state_dict())
    assert are_identical(on_the_cpu(second), state)


def test_buffers_that_were_averaged_are_saved_as_they_act():
    first, second = RunningMoments(()), RunningMoments(())
    first.load_state_dict(stored(10, -1, 4))
    second.load_state_dict(stored(30, 3, 16))
    averaged = torch.optim.swa_utils.AveragedModel(first, use_buffers=True)
    for each in (first, second):
        averaged.update_parameters(each)
    assert_close(averaged.module.state_dict(), stored(20, 1, 9))


@pytest.mark.parametrize(
    ("state", "problem"),
    [
        (stored(1, [0, 0], [1, 1]), "size mismatch for mean"),
        ({"count": torch.ones(())}, 'Missing key.*"mean", "variance"'),
        (stored(1, 0, 1) | {"spread": torch.ones(())}, 'Unexpected key.*"spread"'),
    ],
)
def test_statistics_that_do_not_fit_are_refused(state, problem):
    with pytest.raises(RuntimeError, match=problem):
        RunningMoments(()).load_state_dict(state)
