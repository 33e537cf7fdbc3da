"""Each formula against values worked by hand, or against an independent implementation."""

import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from rl_lightning.nn.functional.augmentations import cut_out, jitter_colors, shift_and_crop
from rl_lightning.nn.functional.distributions import Categorical, Gaussian, squashed_gaussian
from rl_lightning.nn.functional.losses import (
    approximate_kl,
    binary_cross_entropy,
    categorical_kl,
    clipped_surrogate,
    gaussian_kl,
    huber,
    info_nce,
    mean_discrepancy,
    two_hot_cross_entropy,
)
from rl_lightning.nn.functional.masked import explained_variance, masked_mean, masked_standardize
from rl_lightning.nn.functional.returns import generalized_advantages, lambda_returns, n_step_returns
from rl_lightning.nn.functional.values import project, rescale, unrescale
from tests.support.losses import LN2, column


def test_huber_and_its_gradient():
    error = tensor([-3.0, 0.5, 2.0], requires_grad=True)
    huber(error).sum().backward()
    assert huber(error).tolist() == [2.5, 0.125, 1.5] and error.grad.tolist() == [-1, 0.5, 1]


def test_a_projection_splits_each_return_between_its_neighbours():
    returns = tensor([[-5.0, 0.25, 1.0], [0.0, -0.5, 7.0]])
    projected = project(returns, tensor([[0.1, 0.4, 0.5]]).expand(2, 3), -1, 1)
    assert_close(projected, tensor([[0.1, 0.3, 0.6], [0.2, 0.3, 0.5]]))


def test_rescaling_and_its_inverse():
    assert_close(rescale(tensor([-8.0, 0.0, 3.0])), tensor([-2.008, 0.0, 1.003]))
    values = tensor([-1e5, -2.0, -1e-2, 0.0, 0.3, 40.0, 1e6])
    assert_close(unrescale(rescale(values)), values, rtol=1e-5, atol=1e-6)


def test_n_step_returns_bootstrap_at_a_time_limit_and_not_at_an_end():
    # Three columns: one goes on, one has a time limit after two steps, and one ends there.
    valid = tensor([[1, 1, 1], [1, 1, 1], [1, 0, 0], [1, 0, 0]]).bool()
    terminated = tensor([[0, 0, 0], [0, 0, 1], [0, 0, 0], [0, 0, 0]]).bool()
    value = tensor([5.0, 5, 20, 10])[:, None].expand(4, 3)
    returns = n_step_returns(valid.float(), value, terminated, valid, gamma=0.9, n_step=2)
    assert_close(returns, tensor([[18.1, 18.1, 1.9], [10.0, 19.0, 1.0]]))


def test_a_squashed_gaussian_and_its_extremes():
    action, log_prob = squashed_gaussian(tensor([0.25]), tensor([0.5]).log(), tensor([0.5]))
    assert action.item() == pytest.approx(math.tanh(0.5))
    density = math.exp(-0.125) / (0.5 * math.sqrt(2 * math.pi)) / (1 - math.tanh(0.5) ** 2)
    assert log_prob.item() == pytest.approx(math.log(density))
    mean = tensor([[50.0], [-50.0]], requires_grad=True)
    _, log_prob = squashed_gaussian(mean, torch.zeros(1), torch.zeros(1))
    log_prob.sum().backward()
    assert log_prob.tolist() == pytest.approx([100 - math.log(4) - 0.918939] * 2)
    assert mean.grad.tolist() == [[2], [-2]]


@pytest.mark.parametrize(
    ("terminated", "truncated", "middle_target"), [(False, True, 19.0), (True, False, 1.0), (True, True, 1.0)]
)
def test_a_time_limit_bootstraps_and_an_end_does_not(terminated, truncated, middle_target):
    advantages = generalized_advantages(
        reward=column(1.0, 1.0, 100.0),
        value=column(5.0, 5.0, 5.0),
        next_value=column(5.0, 20.0, 5.0),
        terminated=column(False, terminated, False),
        truncated=column(False, truncated, False),
        gamma=0.9,
        gae_lambda=0.5,
    )
    middle = middle_target - 5  # The 100 of the next episode must not reach it.
    assert_close(advantages, column(0.5 + 0.45 * middle, middle, 99.5))


def test_gae_takes_a_discount_per_reward_stream():
    ones, never = torch.ones(2, 1, 2), torch.zeros(2, 1, 2, dtype=torch.bool)
    advantages = generalized_advantages(ones, 0 * ones, 0 * ones, never, never, tensor([0.5, 0.25]), 1.0)
    assert advantages[0, 0].tolist() == [1.5, 1.25]


def test_the_surrogate_clips_only_moves_that_pay():
    losses = clipped_surrogate(tensor([1.5, 1.5, 0.5, 0.5]), tensor([2.0, -2.0, 2.0, -2.0]), 0.2)
    assert_close(losses, tensor([-2.4, 3.0, -1.0, 1.6]))


def test_approximate_kl():
    assert_close(approximate_kl(tensor([0.0, math.log(2)])), tensor([0.0, 1 - math.log(2)]))


def test_masked_statistics_skip_holes():
    values, valid = tensor([1.0, 3.0, math.inf, 5.0]), tensor([True, True, False, True])
    assert masked_mean(values, valid) == 3
    assert_close(masked_standardize(values, valid)[valid], tensor([-1.0, 0.0, 1.0]))
    assert masked_mean(values, valid & False) == 0
    assert masked_standardize(values, tensor([False, True, False, False]))[1] == 3
    assert explained_variance(values / 2, values, valid) == pytest.approx(0.75)


def test_gaussian_agrees_with_torch_even_far_out():
    mean, log_std, action = torch.randn(5, 3), torch.randn(3), torch.randn(5, 3) * 50
    ours, reference = Gaussian(mean, log_std), torch.distributions.Normal(mean, log_std.exp())
    assert_close(ours.log_prob(action), reference.log_prob(action).sum(-1))
    assert_close(ours.entropy(), reference.entropy().sum(-1))


def test_a_masked_categorical_renormalises():
    masked = Categorical(tensor([[1.0, 9.0, 3.0]]).log(), tensor([[True, False, True]]))
    assert masked.log_prob(tensor([2])).exp().item() == pytest.approx(0.75)
    assert masked.entropy().item() == pytest.approx(-0.25 * math.log(0.25) - 0.75 * math.log(0.75))
    assert masked.mode().item() == 2


def test_the_elementary_losses():
    log_probs = torch.tensor([0.5, 0.25, 0.25]).log().expand(3, 3)
    assert_close(
        two_hot_cross_entropy(log_probs, torch.tensor([-1.5, 0, 9]), 2), LN2 * torch.tensor([1.25, 2, 2])
    )
    logits = torch.tensor([math.log(3), math.log(3), -200])
    assert_close(
        binary_cross_entropy(logits, torch.tensor([True, False, True])),
        torch.tensor([math.log(4 / 3), 2 * LN2, 200]),
    )
    assert float(categorical_kl(torch.tensor([0.5, 0.5]), torch.tensor([0.2, 0.8]))) == pytest.approx(
        math.log(1.25)
    )
    assert float(gaussian_kl(*torch.tensor([1, 0, 3, LN2]))) == pytest.approx(LN2 + 5 / 8 - 0.5)


def test_lambda_returns():
    # The last is 2 + 0.25 * 8, and the first 1 + 0.5 * (0.25 * 12 + 0.75 * 4).
    returns = lambda_returns(column(1.0, 2.0), column(12.0, 8.0), column(0.5, 0.25), 0.75)
    assert returns.tolist() == [[4], [4]]


def test_info_nce():
    logits = torch.tensor([[3.0, 1, 4], [1, 1, 2], [1, 1, 1]]).log()
    loss, is_right = info_nce(logits, torch.tensor([True, True, False]))
    assert_close(loss[:2], torch.tensor([4 / 3, 2]).log())
    assert is_right[0] and not info_nce(logits)[1][:2].any()


@pytest.mark.parametrize(("kernel", "distance"), [("laplace", 3), ("gaussian", 5)])
def test_the_discrepancy_of_two_points(kernel, distance):
    first, second = torch.tensor([[0.0, 0]]), torch.tensor([[1.0, -2]])
    expected = math.sqrt(2 - 2 * math.exp(-distance / 4))
    assert mean_discrepancy(first, second, kernel, width=2).item() == pytest.approx(expected, abs=1e-5)


def test_augmentations():
    picture = torch.arange(1, 17, dtype=torch.uint8).view(1, 4, 4, 1)
    shifted = shift_and_crop(picture, torch.tensor([[0, 0.9, 0, 0.1]]), shift=1, crop=1)
    assert shifted[0, :, :, 0].tolist() == [[5, 5, 6, 7], [9, 9, 10, 11], [13, 13, 14, 15], [13, 13, 14, 15]]
    cropped = shift_and_crop(picture, torch.tensor([[0, 0, 0.999, 0]]), shift=0, crop=0.5)
    assert cropped[0, :, :, 0].tolist() == [[3, 3, 4, 4]] * 2 + [[7, 7, 8, 8]] * 2
    assert picture[cut_out(picture, torch.tensor([[0.9, 0]]), 0.5) == 0].tolist() == [9, 10, 13, 14]
    pixel, draws = (
        torch.tensor([100, 100, 250], dtype=torch.uint8),
        torch.tensor([[[0.5, 1, 0.5], [0.5, 0.5, 1]]]),
    )
    assert jitter_colors(pixel.view(1, 1, 1, 3), draws, 0.2).flatten().tolist() == [100, 95, 255]
