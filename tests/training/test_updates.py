"""The compiled update against the eager one, which uses stock autograd and the stock optimiser."""

import copy
import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Callback
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from rl_lightning import A2CModule, Addon, PPOModule
from rl_lightning.compiler import toolchain
from rl_lightning.nn.layers import target_copy
from rl_lightning.training.updates.targets import TargetUpdate
from rl_lightning.training.updates.update import Update, shuffled_columns
from tests.support.envs import AnySpaces
from tests.support.helpers import NormEncoder, fit, small_data, small_ppo, tensors
from tests.support.two_optimizers import TwoOptimizers


def test_a_soft_target_update_taken_twice_at_once():
    source = nn.Linear(1, 1)
    target = target_copy(source)
    source.bias.data[:], target.bias.data[:] = 100, 0
    TargetUpdate({target: source}, tau=0.1, compiled=False)(times=2)
    assert target.bias.item() == pytest.approx(19)


@given(st.integers(1, 70), st.integers(1, 70))
def test_an_epoch_has_each_column_once(width, size):
    columns = shuffled_columns(width, size)
    assert sorted(columns[columns >= 0]) == list(range(width))
    assert columns.shape == (math.ceil(width / size), min(size, width))
    assert columns.min() >= -width


class Executables(Callback):
    """What ran natively in the last training step."""

    def on_train_batch_end(self, trainer, module, *_):
        self.all_compiled = all(update.is_compiled for update in module.active_updates)
        programs = [each for update in module.active_updates for each in update._gradient_programs.values()]
        self.left_to_torch = {
            name for each in programs if each.executable for name in each.executable.left_to_torch
        }


class Reconstruction(Addon):
    def __init__(self, weight=1.0):
        super().__init__()
        self.weight = weight

    def build(self, spec, feature_size):
        self.decoder = nn.Linear(feature_size, spec.observation_space.shape[0])

    def losses(self, batch, features):
        return {
            "reconstruction": self.weight * (self.decoder(features) - batch["observation"]).square().mean()
        }


def with_dropout(space):
    return nn.Sequential(nn.Linear(space.shape[0], 8), nn.Dropout(0.3))


def nested_env():
    observations = spaces.Dict(
        image=spaces.Box(0, 255, (8, 8, 3), np.uint8), kind=spaces.Discrete(3, start=1)
    )
    return AnySpaces(observations, spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,))]))


ANNEALED = {"learning_rate": "linear:3e-3:0", "clip_range": "linear:0.2:0.01"}
NORMALISED = {"normalize_observations": True, "normalize_rewards": True}
CASES = {
    "discrete": (lambda **c: small_ppo(ent_coef=0.01, **ANNEALED, **c), "CartPole-v1", True),
    "continuous": (lambda **c: small_ppo(batch_size=12, **NORMALISED, **c), "Pendulum-v1", True),
    "lstm": (lambda **c: small_ppo(recurrent=8, **c), "CartPole-v1", True),
    "a2c": (lambda **c: A2CModule(hidden_sizes=[8], **c), "CartPole-v1", True),
    "batchnorm": (lambda **c: small_ppo(encoder=NormEncoder, **c), "CartPole-v1", False),
    "dropout and addon": (
        lambda **c: small_ppo(encoder=with_dropout, addons=[Reconstruction()], **c),
        "CartPole-v1",
        False,
    ),
    "nested": (lambda **c: small_ppo(**c), nested_env, False),
    "two optimisers": (TwoOptimizers, "CartPole-v1", False),
}


@pytest.mark.parametrize("case", CASES)
def test_eager_and_compiled_runs_agree(case, notices):
    make, env, is_all_native = CASES[case]
    programs, start = Executables(), fit(make(compiled=False), small_data(env, total_steps=32))
    eager = fit(make(compiled=False), small_data(env, total_steps=192))
    compiled = fit(make(compiled=True), small_data(env, total_steps=192), programs)
    assert programs.all_compiled, notices
    assert not (is_all_native and programs.left_to_torch)
    assert_close(tensors(compiled), tensors(eager), atol=2e-5, rtol=1e-4)
    assert (eager.policy.mlp[0].weight - start.policy.mlp[0].weight).abs().max() > 5e-4


def regression(make_optimizer, compiled, steps=12):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    batch = TensorDict({"x": torch.randn(1, 8, 3), "valid": torch.ones(1, 8, dtype=torch.bool)}, [1, 8])
    optimizer = make_optimizer(
        [{"params": network[0].parameters()}, {"params": network[2].parameters(), "lr": 0.03}]
    )

    def losses(rows):
        return {"error": (network(rows["x"]) - 3).square().mean()}

    update = Update(losses, optimizer, max_grad_norm=2.0, compiled=bool(compiled))
    update.load(batch)
    for _ in range(steps):
        if compiled is None:  # The textbook loop.
            optimizer.zero_grad()
            losses(batch)["error"].backward()
            nn.utils.clip_grad_norm_(network.parameters(), 2.0)
            optimizer.step()
        else:
            update.step()
        optimizer.param_groups[0]["lr"] *= 0.9
    return tensors(network), copy.deepcopy(optimizer.state_dict()["state"])


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda groups: torch.optim.Adam(groups, 0.01, betas=(0.8, 0.9), eps=1e-3),
        lambda groups: torch.optim.Adam(groups, 0.01, weight_decay=0.3),
        lambda groups: torch.optim.Adam(groups, 0.01, amsgrad=True),
        lambda groups: torch.optim.AdamW(groups, 0.01, weight_decay=0.3),
        lambda groups: torch.optim.RMSprop(groups, 0.01, alpha=0.9, eps=1e-2, weight_decay=0.1),
        lambda groups: torch.optim.RMSprop(groups, 0.01, momentum=0.5),
        lambda groups: torch.optim.SGD(groups, 0.01, momentum=0.9),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_weights_and_optimiser_state_follow_the_textbook_loop(make_optimizer, compiled):
    assert_close(regression(make_optimizer, compiled), regression(make_optimizer, None), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "Adagrad", "NAdam", torch.optim.Adafactor, "torch.optim.LBFGS"])
def test_any_optimiser_trains(optimizer):
    settings = {"optimizer": optimizer, "max_grad_norm": None, "n_epochs": 1, "batch_size": None}
    still, moved = (fit(small_ppo(learning_rate=rate, **settings)) for rate in (1e-30, 0.001))
    assert (still.critic[-1].bias - moved.critic[-1].bias).abs() > 1e-6


def test_an_overridden_configure_optimizers_is_honoured_with_the_schedule():
    class Own(PPOModule):
        def configure_optimizers(self):
            groups = [{"params": self.policy.parameters(), "lr": 0.0}, {"params": self.critic.parameters()}]
            return torch.optim.SGD(groups, lr=0.5)

    module = fit(small_ppo(Own, learning_rate="linear:1:0"))
    untrained = fit(small_ppo(learning_rate=0))
    assert [group["lr"] for group in module.trainer.optimizers[0].param_groups] == [0, 0.25]
    assert torch.equal(module.policy.mlp[0].weight, untrained.policy.mlp[0].weight)
    assert not torch.equal(module.critic[0].weight, untrained.critic[0].weight)


@pytest.mark.parametrize(
    ("configure", "message"),
    [
        (lambda one: [one, torch.optim.SGD([nn.Parameter(torch.ones(1))])], "one optimiser"),
        (lambda one: ([one], [torch.optim.lr_scheduler.StepLR(one, 1)]), "Pass a schedule"),
    ],
)
def test_an_override_that_cannot_be_honoured_is_refused(configure, message):
    class Own(PPOModule):
        def configure_optimizers(self):
            return configure(super().configure_optimizers())

    with pytest.raises(ValueError, match=message):
        fit(small_ppo(Own))


@pytest.mark.parametrize("compiled", [False, True])
def test_frozen_weights_stay_frozen_until_they_are_thawed(compiled):
    history = []

    class Thaw(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            history.append(module.policy.encoder.network.weight.clone())
            module.policy.encoder.requires_grad_(len(history) >= 3)

    settings = {"optimizer": "AdamW", "optimizer_kwargs": {"weight_decay": 1.0}, "compiled": compiled}
    fit(
        small_ppo(encoder=lambda _: nn.Linear(4, 8).requires_grad_(False), **settings),
        small_data(total_steps=128),
        Thaw(),
    )
    assert torch.equal(history[0], history[2])
    assert not torch.equal(history[2], history[3])


def test_a_setting_changed_in_mid_run_takes_effect_when_compiled(notices):
    class Change(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.ent_coef = 5.0 * (module.env_steps >= 64)

    runs = [fit(small_ppo(compiled=each), small_data(total_steps=160), Change()) for each in (False, True)]
    assert_close(*map(tensors, runs), atol=1e-5, rtol=1e-4)
    assert not any("eagerly" in notice for notice in notices)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("moment", ["on_fit_start", "on_train_batch_end"])
def test_an_optimiser_that_a_callback_replaces_or_slows_is_obeyed(compiled, moment):
    def stop(_, trainer, module, *rest):
        marks.append(tensors(module))
        if moment == "on_fit_start":
            trainer.optimizers[0].param_groups[0]["lr"] = 0.0
        else:
            trainer.optimizers[0] = torch.optim.Adam(module.parameters(), lr=0.0)

    marks = []
    module = fit(small_ppo(compiled=compiled), small_data(), type("Stop", (Callback,), {moment: stop})())
    assert_close(tensors(module), marks[0], atol=0, rtol=0)
    assert module.step_metrics["train/learning_rate"] == 0


@pytest.mark.parametrize(
    ("compiled", "sizes", "expected"), [(True, [8], 1), (False, [8], 1), (False, [2048, 2048], 2)]
)
def test_only_large_networks_get_more_than_one_thread(compiled, sizes, expected):
    threads = set()

    class Counting(gymnasium.Wrapper):
        def step(self, action):
            threads.add(torch.get_num_threads())
            return self.env.step(action)

    class Look(Addon):
        def transform_collection(self, batch):
            threads.add(torch.get_num_threads())
            return batch

    torch.set_num_threads(2)
    try:
        data = small_data(lambda: Counting(gymnasium.make("CartPole-v1")), num_envs=8, rollout_steps=4)
        fit(small_ppo(compiled=compiled, hidden_sizes=sizes, n_epochs=1, addons=[Look()]), data)
        assert (threads, torch.get_num_threads()) == ({expected}, 2)
    finally:
        torch.set_num_threads(1)


def test_a_loss_that_logs_by_itself_keeps_logging(notices):
    class Logging(PPOModule):
        def losses(self, batch, outputs):
            self.log("mine", float(self.env_steps))
            return super().losses(batch, outputs)

    module = fit(small_ppo(Logging, compiled=True), small_data(total_steps=128))
    assert module.trainer.callback_metrics["mine"] == 96
    assert sum("runs eagerly" in notice for notice in notices) == 1


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-compiler", "no C++ compiler"), ("false", "failed")]
)
def test_without_a_working_compiler_it_says_so_once_and_trains(compiler, reason, monkeypatch, notices):
    monkeypatch.setenv("CXX", compiler)
    assert fit(small_ppo(compiled=True)).updates == 8
    assert len(notices) == 1 and reason in notices[0]


def test_auto_compiles_only_a_long_run_and_annealing_never_compiles_again(monkeypatch, notices):
    builds, build = [], toolchain.build
    monkeypatch.setattr(toolchain, "build", lambda source: builds.append(source) or build(source))
    fit(small_ppo(**ANNEALED))
    assert not builds and not notices
    programs = Executables()
    fit(small_ppo(n_epochs=100, **ANNEALED), small_data(total_steps=160), programs)
    assert programs.all_compiled
    assert len([source for source in builds if source]) == 3  # Policy, gradient and step.
    assert len(notices) == 1 and "Compiling" in notices[0]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_nan_loss_is_named_before_it_reaches_the_weights(compiled):
    class Poisoned(PPOModule):
        def losses(self, batch, outputs):
            return {**super().losses(batch, outputs), "extra": outputs.value.mean() * self.poison}

        def on_train_batch_start(self, batch, index):
            self.poison.fill_(math.nan if index == 2 else 0)

    module = small_ppo(Poisoned, compiled=compiled)
    module.register_buffer("poison", torch.zeros(()))
    with pytest.raises(FloatingPointError, match="extra is nan"):
        fit(module, small_data(total_steps=128))
    assert all(parameter.isfinite().all() for parameter in module.parameters())


def test_a_loss_term_must_be_a_scalar():
    class Unreduced(PPOModule):
        def losses(self, batch, outputs):
            return {"value": outputs.value}

    with pytest.raises(ValueError, match=r"'value' has shape \[1, 16\]"):
        fit(small_ppo(Unreduced))
