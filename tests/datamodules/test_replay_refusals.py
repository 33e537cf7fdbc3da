"""What the off-policy modules and replay refuse or warn of."""

import pytest
from gymnasium import spaces
from pytorch_lightning import Callback

from rl_lightning import (
    CategoricalDQNModule,
    DQNModule,
    PPOModule,
    R2D1Module,
    SACModule,
    SamplerDataModule,
    TD3Module,
)
from rl_lightning.envs.tasks import Point
from tests.support.envs import AnySpaces, stacked_screens
from tests.support.helpers import fit


class NeedsInfo(Point):
    def step(self, action):
        return self._observe(), 0.0, False, False, {"wind": 1}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["gust"]


@pytest.mark.parametrize(
    ("module_class", "settings", "message"),
    [
        (SACModule, {"env": "CartPole-v1"}, r"SACModule needs Box actions, .* Discrete\(2\)"),
        (TD3Module, {"hindsight": True}, "hindsight needs an env with goals.* observes Box"),
        (
            TD3Module,
            {"hindsight": True, "env": lambda: AnySpaces(Point().observation_space, spaces.Box(-1, 1))},
            "hindsight needs a single env with compute_reward",
        ),
        (
            TD3Module,
            {"hindsight": True, "env": NeedsInfo},
            r"its info, and that failed \(KeyError\('gust'\)",
        ),
        (
            R2D1Module,
            {"replay_capacity": 200},
            "spans 29 steps.* holds 25 steps of each of 8 envs.* at least 296",
        ),
        (
            DQNModule,
            {"env": stacked_screens, "replay_capacity": 1e9},
            r"needs 7,5\d\d,\d{3},\d{3},\d{3} bytes .* but [\d,]+ bytes .* are available",
        ),
        (
            PPOModule,
            {"replay_ratio": 4},
            "PPOModule learns from fresh rollouts.* replay_ratio would do nothing",
        ),
        (DQNModule, {"priority_alpha": 0.5}, "unless prioritized=True"),
        (DQNModule, {"replay_ratio": -1}, "replay_ratio must be a finite number of at least 0"),
        (DQNModule, {"replay_capacity": 0}, "replay_capacity must be a whole number"),
        (DQNModule, {"warmup_steps": 1.5}, "warmup_steps must be a whole number"),
        (DQNModule, {"prioritized": "yes"}, "True or False"),
        (TD3Module, {"hindsight": 4}, "from 0 to 1"),
    ],
)
def test_bad_input_is_refused_at_setup_with_the_cause(module_class, settings, message):
    class NeverStarts(Callback):
        def on_fit_start(self, trainer, module):
            pytest.fail("setup let it pass")

    with pytest.raises(ValueError, match=message):
        fit(module_class(), SamplerDataModule(**settings), NeverStarts())


@pytest.mark.parametrize(
    ("module_class", "settings", "message"),
    [
        (SACModule, {"ent_coef": "tuned"}, "'auto_0.1'"),
        (SACModule, {"ent_coef": "auto_0"}, "after 'auto_'"),
        (SACModule, {"target_entropy": "low"}, "target_entropy"),
        (TD3Module, {"tau": 2}, "tau must be"),
        (TD3Module, {"policy_delay": 0}, "policy_delay must be"),
        (DQNModule, {"n_step": 0}, "n_step must be"),
        (CategoricalDQNModule, {"v_min": 5, "v_max": 5}, "v_min must be below v_max"),
        (R2D1Module, {"burn_in": -1}, "burn_in must be"),
    ],
)
def test_a_bad_setting_is_refused(module_class, settings, message):
    with pytest.raises(ValueError, match=message):
        module_class(**settings)


def test_priorities_need_a_loss_that_gives_them():
    class Forgetful(DQNModule):
        def losses(self, batch, features):
            return {"value": super().losses(batch, features)["value"]}

    assert fit(Forgetful(), SamplerDataModule(total_steps=120)).updates == 5
    with pytest.raises(ValueError, match="no 'priority'"):
        fit(Forgetful(), SamplerDataModule(total_steps=120, prioritized=True))


def test_a_run_that_is_all_warm_up_says_so(notices):
    fit(SACModule(), SamplerDataModule(total_steps=100))
    assert any("ends within warmup_steps=100" in notice for notice in notices)


def test_swapped_optimisers_are_refused():
    class Swapped(SACModule):
        def configure_optimizers(self):
            return super().configure_optimizers()[::-1]

    with pytest.raises(ValueError, match="first one for `critics`"):
        fit(Swapped(), SamplerDataModule(total_steps=1))
