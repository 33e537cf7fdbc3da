"""Each formula against values worked by hand, or against an independent implementation."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn, tensor
from torch.testing import assert_close

from rl_lightning import A2CModule, PPOModule
from rl_lightning.core.schedules import Schedule
from rl_lightning.core.spaces import Layout
from rl_lightning.modules.ppo.module import Outputs
from rl_lightning.nn.functional.distributions import Categorical, Gaussian
from rl_lightning.nn.functional.losses import approximate_kl, clipped_surrogate
from rl_lightning.nn.functional.masked import explained_variance, masked_mean, masked_standardize
from rl_lightning.nn.functional.returns import generalized_advantages
from rl_lightning.nn.heads import ActionHead
from rl_lightning.nn.normalizers import RewardNormalizer, RunningMoments
from rl_lightning.nn.recurrent import LSTMCore
from rl_lightning.training.updates.minibatches import shuffled_columns


def column(*values):
    return tensor(values).unsqueeze(1)


def alone(value):
    return value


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


@pytest.mark.parametrize(
    ("module_class", "policy_loss"), [(PPOModule, -0.95), (A2CModule, 1.25 * math.log(2))]
)
def test_each_loss_term(module_class, policy_loss):
    module = module_class(ent_coef=0.1, vf_coef=0.5, normalize_advantage=False)
    module.clip.fill_(0.2)
    rows = {
        "valid": [True, True, False],
        "advantage": [2.0, -0.5, 1e6],
        "value_target": [1.0, 5.0, 1e6],
        "log_prob": [math.log(1 / 8), math.log(1 / 8), -50.0],
    }
    batch = TensorDict({name: tensor([row]) for name, row in rows.items()}, [1, 3])
    uniform = ActionHead(Layout(spaces.Discrete(4), "action"))(torch.zeros(1, 3, 4), torch.ones(1, 3, 4) > 0)
    log_prob = tensor([[1 / 4, 1 / 8, 1.0]]).log()  # Ratios of 2 and 1.
    terms = module.losses(batch, Outputs(None, uniform, log_prob, value=tensor([[2.0, 2.0, 2.0]])))
    assert terms["policy"].item() == pytest.approx(policy_loss)
    assert terms["value"].item() == pytest.approx(0.5 * (1 + 9) / 2)
    assert terms["entropy"].item() == pytest.approx(-0.1 * math.log(4))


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


def test_samples_follow_the_distribution():
    head = ActionHead(Layout(spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))]), "action"))
    head.log_stds[0].data.fill_(math.log(2))
    outputs = tensor([math.log(0.1), math.log(0.2), math.log(0.7), 5.0]).expand(20_000, 4)
    noise = torch.from_numpy(head.draw_noise(np.random.default_rng(0), 20_000)).float()
    action = head(outputs, torch.ones(20_000, 3, dtype=torch.bool)).sample(noise)
    assert (action["0"].bincount() / 20_000).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.01)
    assert [action["1"].mean().item(), action["1"].std().item()] == pytest.approx([5, 2], abs=0.05)


def test_the_lstm_is_torchs_with_a_reset_per_env():
    core, reference = LSTMCore(3, 4), nn.LSTM(3, 4)
    reference.weight_ih_l0, reference.bias_ih_l0 = core.from_input.weight, core.from_input.bias
    reference.weight_hh_l0, reference.bias_hh_l0 = core.from_hidden.weight, nn.Parameter(torch.zeros(16))
    inputs, first = torch.randn(6, 2, 3), torch.zeros(6, 2, dtype=torch.bool)
    first[4, 1] = True
    state = {"hidden": torch.randn(2, 4), "cell": torch.randn(2, 4)}
    ours = core(inputs, first, state)["hidden"]
    expected = reference(inputs, (state["hidden"][None], state["cell"][None]))[0].clone()
    expected[4:, 1] = reference(inputs[4:, 1])[0]
    assert_close(ours, expected)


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


@given(st.integers(1, 70), st.integers(1, 70))
def test_an_epoch_has_each_column_once(width, size):
    columns = shuffled_columns(width, size)
    assert sorted(columns[columns >= 0]) == list(range(width))
    assert columns.shape == (math.ceil(width / size), min(size, width))
    assert columns.min() >= -width


def test_schedules():
    assert [Schedule("rate", "linear:1e-3:2e-4")(left) for left in (1, 0.5, 0)] == pytest.approx(
        [1e-3, 6e-4, 2e-4]
    )
    assert Schedule("rate", "3e-4")(0.3) == 3e-4
    assert Schedule("rate", lambda left: left**2)(0.5) == 0.25
    with pytest.raises(ValueError, match=r"rate\(0.5\) must be"):
        Schedule("rate", lambda left: -left)(0.5)
