"""`predict_values` and `action_probabilities`."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning.nn import rescale
from tests.support.losses import BOX, TWO, built, constant, set_linear
from tests.support.modules import MODULES, Subject


def test_a_value_is_in_the_envs_rewards():
    module = built("PPOModule", BOX, TWO, normalize_rewards=True)
    set_linear(module.critic, [[2.0]], [1.0])
    module.reward_normalizer.moments.update(torch.tensor([-3.0, 3.0]), lambda sums: sums)
    assert module.predict_values([0.5]) == pytest.approx(6)
    assert module.predict_values([[0.5], [-1.0]]).tolist() == pytest.approx([6, -3])


def test_probabilities_of_choices_heed_the_mask():
    module = built("PPOModule", BOX, spaces.Discrete(3, start=5))
    constant(module.policy.mlp, [0, math.log(3), math.log(4)])
    assert module.action_probabilities([0.0]).tolist() == pytest.approx([1 / 8, 3 / 8, 1 / 2])
    assert module.action_probabilities([0.0], action_mask=[1, 1, 0]).tolist() == pytest.approx(
        [0.25, 0.75, 0]
    )
    assert module.action_probabilities([[0.0]] * 2, action=[6, 7]).tolist() == pytest.approx([3 / 8, 1 / 2])
    with pytest.raises(ValueError, match="one for each of 2"):
        module.action_probabilities([[0.0]] * 2, action=[6])


@pytest.mark.parametrize("name", ["PPOModule", "SACModule"])
def test_a_density_is_that_of_the_actions_that_predict_draws(name):
    module = built(
        name, BOX, spaces.Box(2, 12, (1,)), **{"log_std_init": -1.5} if name == "PPOModule" else {}
    )
    constant(module.policy.mlp, [0.2] if name == "PPOModule" else [0.2, -1])
    drawn = module.predict(np.zeros((20_000, 1)), deterministic=False)[0]
    grid = np.linspace(6.005, 7.995, 200)[:, None]
    mass = module.action_probabilities(np.zeros((200, 1)), action=grid).sum() * 0.01
    assert mass == pytest.approx(((drawn > 6) & (drawn < 8)).mean(), abs=0.01)
    with pytest.raises(ValueError, match="Pass action="):
        module.action_probabilities([0.0])


def test_dqns_values_and_its_exploration():
    module = built("DQNModule", BOX, spaces.Discrete(3))
    constant(module.policy.head, [1, 5, 2])
    module.policy.epsilon.fill_(0.2)
    assert module.predict_action_values([0.0]).tolist() == [1, 5, 2]
    assert (module.predict_values([0.0]), module.predict_values([0.0], action_mask=[1, 0, 1])) == (5, 2)
    assert module.action_probabilities([0.0], action_mask=[1, 0, 1]).tolist() == pytest.approx([0.1, 0, 0.9])


def test_r2d1s_rescaling_and_sacs_reward_scale_are_undone():
    r2d1, sac = built("R2D1Module", BOX, TWO, dueling=False), built("SACModule", BOX, BOX, reward_scale=4)
    constant(r2d1.policy.head, rescale(torch.tensor([8.0, 3])).tolist())
    assert r2d1.predict_values([0.0]) == pytest.approx(8, abs=1e-2)
    constant(sac.critics.mlps[0], 12), constant(sac.critics.mlps[1], 8)
    assert sac.predict_values([0.0]) == 2


def test_memory_changes_the_value():
    module = built("PPOModule", BOX, TWO, recurrent=4)
    state = module.predict([1.0])[1]
    fresh = module.predict_values([0.0])
    assert module.predict_values([0.0], state) != fresh == module.predict_values([0.0], state, True)


@pytest.mark.parametrize("name", MODULES)
def test_each_module_answers_or_says_that_it_cannot(name):
    subject = Subject(name)
    observations = subject.space("pixels") if subject.observations == "picture" else BOX
    module = built(
        name, observations, BOX if subject.actions == "box" else TWO, hidden_sizes=[4], **subject.settings
    )
    batch = np.stack([observations.sample() for _ in range(3)])
    reads_none = not module.reads_rewards or name == "DynamicsModule"
    draws = name in ("DIAYNModule", "SMMModule", "PEARLModule", "PlayerObserverModule")
    if reads_none or draws:
        with pytest.raises(NotImplementedError, match="value"):
            module.predict_values(batch)
    else:
        assert module.predict_values(batch).shape == (3,)
    try:
        chances = module.action_probabilities(batch, action=module.predict(batch)[0])
    except NotImplementedError as error:
        assert "probabilities" in str(error) or "option" in str(error)
    else:
        assert chances.shape == (3,) and (chances > 0).all() and not draws
