import math
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

from rl_lightning.envs.tasks import Counter
from tests.support.helpers import collect, trainer
from tests.support.losses import ACTED, BOX, HALF, TWO, built, constant, one_step, values
from tests.support.modules import Subject

PROMISES = Path(__file__).parents[1] / "promises"
# The choice is (1/4, 3/4) by an epsilon of 1/2, or (3/4, 1/4) as it is learned.
WITH_EACH_CHOICE = pytest.mark.parametrize(("epsilon", "afresh"), [(0.5, 4), (None, 2)])


def option_critic(epsilon, observations=BOX, **settings):
    """Q is (1, 5), and the options end with the chances 1/2 and 1/4."""
    settings |= {"n_options": 2, "deliberation_cost": 0.5, "ent_coef": 0, "option_epsilon": epsilon}
    module = built("OptionCriticModule", observations, TWO, **settings)
    constant(module.critic, [1, 5])
    constant(module.policy.manager, [math.log(3), 0] * (epsilon is None) + [0, -math.log(3)])
    return module


def terms_of(module, **fields):
    batch = one_step(**ACTED, log_prob=HALF, advantage=0.0, value_target=3.0, option=1, previous_option=0)
    return values(module.minibatch_losses(batch.update(fields), module.encode(batch)))


@WITH_EACH_CHOICE
def test_an_option_is_worth_what_follows_it_less_the_cost_of_a_switch(epsilon, afresh):
    batch = one_step(**ACTED, reward=0.0, option=0, has_ended=False).expand(4, 1).clone()
    batch["option"][1:3], batch["has_ended"][1], batch["truncated"][2] = 1, True, True
    with torch.no_grad():
        value, next_value = option_critic(epsilon).values(batch)
    assert value.flatten().tolist() == [1, 5, 5, 1]
    assert next_value.flatten().tolist() == pytest.approx(
        [4.5, 5, 0.75 * 5 + 0.25 * (afresh - 0.5), 0.5 * 1 + 0.5 * (afresh - 0.5)]
    )


@WITH_EACH_CHOICE
def test_an_option_learns_to_end_against_the_value_that_is_bootstrapped_from(epsilon, afresh):
    terms = terms_of(option_critic(epsilon))
    assert [terms["ending"], terms["value"]] == pytest.approx([0.5 * (1 - afresh + 0.5), 2])
    assert terms.get("choice") == (None if epsilon else pytest.approx(-2))


def test_beside_a_privileged_critic_the_policy_chooses_by_values_of_its_own():
    module = option_critic(0.5, spaces.Dict(critic=BOX, policy=BOX), privileged_observations=["critic"])
    constant(module.policy.option_values, [7, 6])
    terms = terms_of(module, observation={"critic": torch.zeros(1, 1, 1), "policy": torch.zeros(1, 1, 1)})
    assert [terms["ending"], terms["choice"]] == pytest.approx([0.5 * (1 - 2 + 0.5), 0.5 * 9])


@pytest.mark.parametrize(("epsilon", "share"), [(0.5, 0.75), (0, 1)])
def test_the_best_option_is_chosen_but_for_epsilon(epsilon, share):
    module = option_critic(epsilon, learning_rate=0)
    batch = collect(
        lambda: TransformObservation(Counter(1), lambda seen: seen[2:], BOX), module, total_steps=256
    )
    assert batch["option"].float().mean() == pytest.approx(share, abs=0.1 * bool(epsilon))


def test_an_earlier_checkpoint_resumes_in_a_new_module_with_its_learned_choice():
    subject = Subject("OptionCriticModule")
    module, path = subject.module(normalize_observations=True), PROMISES / "v3/OptionCriticModule.ckpt"
    trainer().fit(module, subject.data(total_steps=128), ckpt_path=path)
    assert (module.option_epsilon, module.policy.epsilon, module.env_steps) == (None, None, 128)


def test_an_option_lasts_until_it_ends():
    batch = collect("CartPole-v1", Subject("OptionCriticModule").module(recurrent=4), total_steps=256)
    assert torch.equal(batch["previous_option"][1:], batch["option"][:-1])
    kept = batch[~batch["has_ended"] & ~batch["first"]]
    assert torch.equal(kept["option"], kept["previous_option"]) and 0.3 < len(kept) / 256 < 0.7
