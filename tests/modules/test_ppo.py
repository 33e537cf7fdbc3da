"""PPO and A2C: what they learn from, and their losses."""

import itertools
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn, tensor
from torch.testing import assert_close

from rl_lightning import A2CModule, Addon, PPOModule
from rl_lightning.core.spaces import Layout
from rl_lightning.envs.tasks import Counter
from rl_lightning.nn import Outputs
from rl_lightning.nn.heads import ActionHead
from rl_lightning.nn.policies import unrolling
from tests.support.envs import Masked, uneven_counters
from tests.support.helpers import Batches, NormEncoder, fit, small_data, small_ppo


class Spy(PPOModule):
    """Keeps every minibatch, with the number of its rollout."""

    def on_fit_start(self):
        self.seen = []

    def losses(self, batch, outputs):
        self.seen.append((self.global_step, batch, outputs))
        return super().losses(batch, outputs)


@pytest.mark.parametrize(
    ("env", "recurrent", "data"),
    [
        ("Pendulum-v1", False, {}),
        (Masked, False, {"num_workers": 2}),
        ("CartPole-v1", True, {"num_workers": 2, "max_decorrelation_steps": 20}),
        (uneven_counters(), True, {}),
        (uneven_counters(), True, {"wait_reset": True}),
    ],
)
def test_the_first_minibatch_of_every_rollout_has_a_ratio_of_one(env, recurrent, data):
    settings = {"normalize_observations": True, "normalize_rewards": True, "learning_rate": 0.02}
    module = fit(small_ppo(Spy, recurrent=recurrent, **settings), small_data(env, total_steps=128, **data))
    for _, minibatches in itertools.groupby(module.seen, key=lambda seen: seen[0]):
        errors = [
            (out.log_prob - batch["log_prob"])[batch["valid"]].abs().max() for _, batch, out in minibatches
        ]
        assert errors[0] < 1e-5 < errors[-1]
    assert module.seen[-1][0] >= 3


def test_memory_and_the_previous_step_reset_at_each_envs_own_end():
    seen = Batches()
    module = fit(small_ppo(recurrent=True, learning_rate=0), small_data(uneven_counters()), seen)
    batch = torch.cat(seen.batches)
    assert batch["first"].sum(0).tolist() == [11, 5]
    goes_on = ~batch["first"][1:]
    assert torch.equal(batch["previous_action"][1:], batch["action"][:-1] * goes_on)
    assert torch.equal(batch["previous_reward"][1:], batch["reward"][:-1] * goes_on)
    features, states = unrolling.unroll(module.policy, batch)
    assert_close(seen.batches[1]["state", "cell"][0], states["cell"][15])
    assert_close(unrolling.unroll(module.policy, batch[3:6, :1])[0], features[3:6, :1])  # From a wrong state.


class StepValue(nn.Module):
    """20 at the final observation of a three-step Counter, and 5 elsewhere."""

    def forward(self, features):
        return 5 + 15 * (features[..., 2:] == 3).float()


@pytest.mark.parametrize(("time_limit", "last"), [(True, 19), (False, 1)])
def test_the_targets_that_the_loss_sees(time_limit, last):
    class KnownValues(Spy):
        def build_networks(self, spec):
            super().build_networks(spec)
            self.critic = StepValue()

    module = small_ppo(KnownValues, gamma=0.9, gae_lambda=1, batch_size=None)
    fit(
        module,
        small_data(lambda: Counter(3, time_limit=time_limit), num_envs=1, rollout_steps=4, total_steps=4),
    )
    batch = module.seen[0][1][0]
    targets = {
        (int(row[1]), int(row[2])): float(target)
        for row, target in zip(batch["observation"], batch["value_target"], strict=True)
    }
    assert targets == pytest.approx(
        {(0, 2): last, (0, 1): 1 + 0.9 * last, (0, 0): 1.9 + 0.81 * last, (1, 0): 5.5}
    )


def test_a_recurrent_bootstrap_carries_the_memory_on(monkeypatch):
    seen = Batches()
    module = fit(small_ppo(recurrent=True, learning_rate=0), small_data(lambda: Counter(99, label=1)), seen)
    monkeypatch.setattr(unrolling, "_MOST_ELEMENTS", 1)  # One column at a time.
    with torch.no_grad():
        whole, _ = unrolling.rollout_values(module.policy, module.critic, torch.cat(seen.batches))
        cut = seen.batches[0].clone()
        cut["truncated"][5] = True
        _, successors = unrolling.rollout_values(module.policy, module.critic, cut)
    assert_close(successors, whole[1:17])


@pytest.mark.parametrize("encoder", [None, NormEncoder])
def test_a_rollout_of_65_with_minibatches_of_64(encoder):
    module = small_ppo(Spy, batch_size=64, n_epochs=1, encoder=encoder)
    fit(module, small_data(num_envs=1, rollout_steps=65, total_steps=65))
    assert [int(batch["valid"].sum()) for _, batch, _ in module.seen] == [64, 1]
    assert all(parameter.isfinite().all() for parameter in module.parameters())


def test_the_kl_limit_ends_a_rollouts_updates():
    free, limited = (
        fit(small_ppo(learning_rate=0.1, n_epochs=10, target_kl=limit)) for limit in (None, 1e-4)
    )
    assert free.updates == 40
    assert 2 <= limited.updates < 10


def test_dropout_is_off_when_acting_and_on_when_learning():
    module = small_ppo(
        Spy, encoder=lambda _: nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5)), learning_rate=0
    )
    seen = Batches()
    fit(module, None, seen)
    assert (module.seen[0][2].features == 0).any()
    observations = np.random.default_rng(0).normal(size=(50, 4))
    assert (module.predict(observations)[0] == module.predict(observations)[0]).all()
    assert all(part.training for part in module.modules())
    batch, policy = seen.batches[0], module.policy.eval()
    distribution = policy.distribution(policy.encoder(batch["observation"]), batch["action_mask"])
    assert_close(distribution.log_prob(batch["action"]), batch["log_prob"])


def test_an_addon_can_change_rewards_and_minibatches_and_add_a_loss():
    class Everything(Addon):
        def build(self, spec, feature_size):
            self.guess = nn.Parameter(torch.zeros(()))

        def transform_collection(self, batch):
            return batch.set("reward", batch["reward"] + 10)

        def transform_minibatch(self, batch):
            return batch.set("marked", batch["valid"])

        def losses(self, batch, features):
            return {"guess": (self.guess - 1).square()}

    module = fit(small_ppo(Spy, addons=[Everything()], gamma=0))
    batch = module.seen[0][1]
    assert_close(batch["value_target"], torch.full((1, 16), 11.0))
    assert batch["marked"].all()
    assert module.addons[0].guess > 0 and module.step_metrics["loss/guess"] < 1


@pytest.mark.parametrize(
    ("module_class", "policy_loss"), [(PPOModule, -0.95), (A2CModule, 1.25 * math.log(2))]
)
def test_each_loss_term(module_class, policy_loss):
    module = module_class(ent_coef=0.1, vf_coef=0.5, normalize_advantage=False)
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
