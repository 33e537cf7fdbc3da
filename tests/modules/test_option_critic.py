import math

import pytest
import torch

from tests.support.helpers import collect
from tests.support.losses import ACTED, BOX, HALF, TWO, built, constant, one_step, values
from tests.support.modules import Subject


def option_critic():
    """Q is (1, 5), the choice (3/4, 1/4) and so V is 2, and the options end with the chances 1/2 and 1/4."""
    module = built("OptionCriticModule", BOX, TWO, n_options=2, deliberation_cost=0.5, ent_coef=0)
    constant(module.critic, [1, 5]), constant(module.policy.manager, [math.log(3), 0, 0, -math.log(3)])
    return module


def test_an_option_is_worth_what_follows_it_less_the_cost_of_a_switch():
    batch = one_step(**ACTED, reward=0.0, option=0, has_ended=False).expand(4, 1).clone()
    batch["option"][1:3], batch["has_ended"][1], batch["truncated"][2] = 1, True, True
    with torch.no_grad():
        value, next_value = option_critic().values(batch)
    assert value.flatten().tolist() == [1, 5, 5, 1]
    assert next_value.flatten().tolist() == pytest.approx(
        [4.5, 5, 0.75 * 5 + 0.25 * 1.5, 0.5 * 1 + 0.5 * 1.5]
    )


def test_an_option_learns_to_end_where_another_is_better_by_more_than_the_cost():
    batch = one_step(**ACTED, log_prob=HALF, advantage=0.0, value_target=3.0, option=1, previous_option=0)
    module = option_critic()
    terms = values(module.minibatch_losses(batch, module.encode(batch)))
    assert [terms[name] for name in ("ending", "choice", "value")] == pytest.approx(
        [0.5 * (1 - 5 + 0.5), -2, 2]
    )


def test_an_option_lasts_until_it_ends():
    batch = collect("CartPole-v1", Subject("OptionCriticModule").module(recurrent=4), total_steps=256)
    assert torch.equal(batch["previous_option"][1:], batch["option"][:-1])
    kept = batch[~batch["has_ended"] & ~batch["first"]]
    assert torch.equal(kept["option"], kept["previous_option"]) and 0.3 < len(kept) / 256 < 0.7
