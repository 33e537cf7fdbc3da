"""What `RLModule` gives every algorithm: seeding, `predict`, copies and checked settings."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback, seed_everything
from torch import nn
from torch.testing import assert_close

from rl_lightning import PPOModule
from tests.support.envs import uneven_counters
from tests.support.helpers import Batches, NormEncoder, are_identical, fit, small_data, small_ppo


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
