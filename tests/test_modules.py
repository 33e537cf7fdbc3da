"""PPO and A2C as wholes: what they learn from, how they predict, and that they learn."""

import copy
import itertools
import math
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from pytorch_lightning import Callback, seed_everything
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from torch import nn
from torch.testing import assert_close

from rl_lightning import Addon, PPOModule, SamplerDataModule
from rl_lightning.callbacks import Evaluation
from rl_lightning.envs.tasks import Counter
from rl_lightning.nn.policies import unrolling as values
from tests.envs import Masked
from tests.helpers import Batches, NormEncoder, are_identical, fit, small_data, small_ppo, trainer


class Spy(PPOModule):
    """Keeps every minibatch, with the number of its rollout."""

    def on_fit_start(self):
        self.seen = []

    def losses(self, batch, outputs):
        self.seen.append((self.global_step, batch, outputs))
        return super().losses(batch, outputs)


def uneven_counters():
    lengths = itertools.cycle([7, 3])
    return lambda: Counter(next(lengths), label=1, time_limit=True)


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
    features, states = values.unroll(module.policy, batch)
    assert_close(seen.batches[1]["state", "cell"][0], states["cell"][15])
    assert_close(values.unroll(module.policy, batch[3:6, :1])[0], features[3:6, :1])  # From a wrong state.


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
    monkeypatch.setattr(values, "_MOST_ELEMENTS", 1)  # One column at a time.
    with torch.no_grad():
        whole, _ = values.rollout_values(module.policy, module.critic, torch.cat(seen.batches))
        cut = seen.batches[0].clone()
        cut["truncated"][5] = True
        _, successors = values.rollout_values(module.policy, module.critic, cut)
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


@pytest.mark.parametrize("compiled", [False, True])
def test_one_seed_gives_one_run(compiled):
    def run(seed, **data):
        module = small_ppo(compiled=compiled, normalize_observations=True, encoder=NormEncoder)
        return fit(module, small_data("Pendulum-v1", seed=seed, total_steps=128, **data))

    def run_globally_seeded(seed):
        seed_everything(seed)
        return run(None)

    assert are_identical(run(1), run(1))
    assert not are_identical(run(1), run(2))
    assert are_identical(run_globally_seeded(1), run_globally_seeded(1))
    assert not are_identical(run_globally_seeded(1), run(None))


def test_runs_that_branch_from_one_module_follow_their_own_seeds():
    trunk = fit(None, small_data(seed=None))

    def branch(seed):
        seed_everything(seed)
        return fit(copy.deepcopy(trunk), small_data(seed=None, total_steps=128))

    assert are_identical(branch(1), branch(1)) and not are_identical(branch(1), branch(2))


def test_gradients_that_a_callback_leaves_behind_are_not_applied():
    class Diagnose(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            module.critic(batch["observation"]).sum().backward()

    assert are_identical(fit(small_ppo(compiled=True), None, Diagnose()), fit(small_ppo(compiled=True)))


def test_a_nan_action_never_reaches_the_env():
    def encoder(space):
        return nn.Threshold(math.inf, math.nan)

    with pytest.raises(FloatingPointError, match="policy's action is NaN"):
        fit(small_ppo(encoder=encoder), small_data("Pendulum-v1"))


def test_predict_repeats_what_the_sampler_did_with_memory():
    seen = Batches()
    module = fit(
        small_ppo(recurrent=True, reads_reward=True, learning_rate=0), small_data(uneven_counters()), seen
    )
    batch, state = seen.batches[0], None
    for step in batch:
        if state is not None:
            state = (step["previous_action"].numpy(), *state[1:])  # The sampler explored.
        _, state = module.predict(step["observation"], state, step["first"], reward=step["previous_reward"])
    assert_close(torch.tensor(state[1]), seen.batches[1]["state", "hidden"][0])
    with pytest.raises(ValueError, match="reward="):
        module.predict(batch["observation"][0], state)


@pytest.mark.parametrize(
    ("observation", "message"),
    [(np.zeros(5), r"shape \(5,\)"), (np.full(4, np.nan), "NaN"), ((np.zeros(4), {}), "without the info")],
)
def test_predict_refuses_a_bad_observation(observation, message):
    with pytest.raises(ValueError, match=message):
        fit().predict(observation)


def test_predict_needs_networks():
    with pytest.raises(RuntimeError, match="Fit it"):
        PPOModule().predict(np.zeros(4))


def test_a_module_can_be_copied_during_and_after_a_run():
    class Copy(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.copied = pickle.loads(pickle.dumps(module))

    callback = Copy()
    module = fit(small_ppo(compiled=True), None, callback)
    assert are_identical(callback.copied, module) and are_identical(copy.deepcopy(module), module)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": 1.5}, "gamma must be a finite number from 0 to 1"),
        ({"learning_rate": -1}, "learning_rate must be"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
        ({"clip_range": "lin_0.2"}, "linear:3e-4:0"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"n_epochs": 2.5}, "n_epochs must be a whole number"),
        ({"max_grad_norm": 0}, "None to turn it off"),
        ({"hidden_sizes": 64}, "list of layer widths"),
        ({"normalize_rewards": "no"}, "True or False"),
        ({"compiled": "yes"}, "compiled must be one of"),
        ({"optimizer": "Adan"}, "Did you mean 'adam'"),
        ({"optimizer_kwargs": {"lr": 1}}, "Set learning_rate"),
        ({"encoder": nn.Linear(4, 4)}, "a class or a function"),
        ({"encoder": "nowhere.Encoder"}, "not an importable"),
        ({"encoder": lambda _: nn.Linear(5, 4)}, "encoder failed on a batch"),
        ({"encoder": lambda _: nn.Flatten(0)}, r"gave shape \[12\]"),
        ({"addons": [nn.Identity()]}, "rl_lightning.Addon"),
    ],
)
def test_a_bad_setting_is_refused(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(PPOModule(**settings))


def final_return(module, data):
    fit(module, data)
    return trainer(Evaluation(episodes=50)).test(module, data, verbose=False)[0]["eval/return"]


@pytest.mark.optimised
def test_the_default_call_solves_cartpole_by_stable_baselines_own_measure():
    module = fit(PPOModule(), SamplerDataModule())
    assert 100_000 <= module.env_steps < 102_048
    assert evaluate_policy(module, Monitor(gymnasium.make("CartPole-v1")))[0] >= 475
    assert final_return(PPOModule(learning_rate=0), SamplerDataModule(total_steps=1)) < 200


@pytest.mark.optimised
def test_memory_solves_recall_and_nothing_else_does():
    def score(recurrent):
        data = SamplerDataModule("rl_lightning/Recall-v0", env_kwargs={"delay": 3}, total_steps=30_000)
        return final_return(PPOModule(recurrent=recurrent), data)

    assert score(True) > 0.95
    assert score(False) < 0.75
