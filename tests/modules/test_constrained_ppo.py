"""Constrained PPO: its controller, and what its multiplier weighs."""

from pathlib import Path

import numpy as np
import pytest

from rl_lightning import ConstrainedPPOModule
from rl_lightning.envs.tasks import Counter
from rl_lightning.modules.ppo.constrained import PIDController
from tests.support.helpers import MemoryLogger, fit, small_data, small_ppo, trainer
from tests.support.losses import ACTED, BOX, HALF, TWO, built, constant, one_step, targets, values
from tests.support.modules import Subject


def outputs(costs, limit, gains, smoothing, delay):
    """A cost of None is a rollout in which no episode ends."""
    controller = PIDController(delay)
    for cost in costs:
        if cost is not None:
            controller.last_error.fill_(cost - limit)
        controller.update(limit, gains, smoothing)
        yield controller.output.item()


def test_the_controller_floors_its_integral_and_its_output_and_resists_only_a_rise():
    found = outputs([12, 13, 11, 0, 11], 10, [1, 0.5, 2], smoothing=0, delay=1)
    assert list(found) == [2 + 1 + 24, 3 + 2.5 + 2, 1 + 3, 0, 1 + 0.5 + 22]


@pytest.mark.parametrize(
    ("gains", "wanted"),
    [
        ([1, 0, 0], [0, 3, 4.5, 9.25, 3.625]),
        ([0, 1, 0], [0, 6, 12, 26, 24]),
        ([0, 0, 1], [0, 4, 6, 11 - 4, 0]),  # The averages of the cost are 4, 6, 11 and 5.5.
    ],
)
def test_p_and_d_are_smoothed_and_a_cost_stands_until_the_next(gains, wanted):
    assert list(outputs([None, 8, None, 16, 0], 2, gains, smoothing=0.5, delay=2)) == wanted


def test_the_integral_starts_at_the_initial_multiplier():
    controller = built("ConstrainedPPOModule", BOX, TWO, initial_multiplier=3).controller
    assert controller.output == 3
    controller.last_error.fill_(-1)
    controller.update(2, [0, 0.5, 0], 0.95)
    assert controller.output == 2.5


class SixValues(Counter):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward, np.float32(self._step), *rest


@pytest.mark.parametrize("settings", [{}, {"sampler": "batched", "num_workers": 1}, {"wait_reset": True}])
def test_costs_of_six_value_steps_are_summed_across_rollouts_and_logged(settings):
    module = small_ppo(
        ConstrainedPPOModule, cost_limit=5, pid_gains=[0.1, 0, 0], pid_smoothing=0, recurrent=4
    )
    fit(module, small_data(SixValues, rollout_steps=3, **settings), logger=(logger := MemoryLogger()))
    assert (logger.series("train/cost").popitem()[1], module.step_metrics["train/multiplier"]) == (15, 1)


def test_the_multiplier_weighs_the_raw_advantages_of_scaled_costs():
    controlled = {"cost_limit": 9, "cost_scale": 2, "pid_gains": [0, 1, 0]}  # (15 - 9) / 2 makes it 3.
    batch = targets(
        small_ppo(ConstrainedPPOModule, gamma=0.5, gae_lambda=1, **controlled), small_data(SixValues)
    )
    costs, returns = np.array([3 + 2 + 1.25, 4 + 2.5, 5]) / 2, np.array([1.75, 1.5, 1])
    assert batch["cost_target"][2:5, 0].tolist() == costs.tolist()
    assert batch["value_target"][2:5, 0].tolist() == returns.tolist()
    assert batch["advantage"][2:5, 0].tolist() == ((returns - 1 - 3 * (costs - 1)) / 4).tolist()


def test_the_policy_learns_from_that_one_advantage_and_the_cost_critic_from_its_own_target():
    module = built("ConstrainedPPOModule", BOX, TWO)
    constant(module.policy.mlp, 0), constant(module.cost_critic, 1)
    batch = one_step(**ACTED, log_prob=HALF, advantage=2.0, value_target=0.0, cost_target=5.0)
    terms = values(module.minibatch_losses(batch, module.encode(batch)))
    assert (terms["policy"], terms["cost_value"]) == (-2, 0.5 * 16)


@pytest.mark.parametrize(("name", "value"), [("cost_scale", 0), ("pid_smoothing", 1), ("pid_delay", 0)])
def test_a_setting_that_would_break_the_controller_is_refused(name, value):
    with pytest.raises(ValueError, match=name):
        ConstrainedPPOModule(**{name: value})


def test_a_checkpoint_with_no_averages_resumes_in_a_new_module():
    subject, path = Subject("ConstrainedPPOModule"), Path(__file__).parents[1] / "promises/v3"
    module = subject.module(normalize_observations=True)
    trainer().fit(module, subject.data(total_steps=128), ckpt_path=path / "ConstrainedPPOModule.ckpt")
    assert module.env_steps == 128 and module.controller.smoothed_error > 0
