"""Whatever is changed in the learner's policy reaches the actors, from the next collection on."""

import contextlib
import dataclasses
import functools
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

from rl_lightning import PPOModule
from rl_lightning.callbacks import Evaluation
from rl_lightning.core.policy import Policy, acting_mode
from rl_lightning.envs.maker import EnvMaker
from rl_lightning.samplers.base import SamplerConfig
from rl_lightning.samplers.parallel import ParallelSampler
from rl_lightning.samplers.serial import SerialSampler
from rl_lightning.samplers.worker_pool import FaultTolerance
from tests.support.helpers import fit, small_data, small_ppo, workers

SHIFT = 0.0


class Scaled(nn.Module):
    usual = 1.0

    def __init__(self):
        super().__init__()
        self.gain, self.settings, self.table = 1.0, types.SimpleNamespace(inner={"a": 1.0}), np.ones(2)
        self.plain, self.function = torch.ones(()), torch.tanh
        self.register_buffer("offset", torch.zeros(()))

    def forward(self, rows):
        gain = self.gain * self.usual * self.settings.inner["a"] * self.table[1] * getattr(self, "late", 1)
        return self.function(rows) * gain * self.plain + self.offset + SHIFT


class Reporting(Policy):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 3), Scaled(), nn.Linear(3, 2))

    def act(self, step, state, explore):
        return step.first.long(), {}, {"seen": self.layers(step.observation)}


class Lender:
    factor = 1.0

    def hook(self, layer, given, result):
        return result * self.factor


def changes():
    """Each is made on top of those before it."""
    lender, handles = Lender(), []
    lender.factor = 0.9

    def widen(p):
        p.layers[0], p.layers[2] = nn.Linear(4, 5), nn.Sequential(nn.Dropout(), nn.Linear(5, 2))

    def reshape(p):
        p.layers[0].weight.data, p.layers[0].bias.data = torch.randn(6, 4), torch.randn(6)
        p.layers[2][1].weight.data = torch.randn(2, 6)

    return [
        lambda p: setattr(p.layers[1], "gain", 2.0),
        lambda p: setattr(p.layers[1], "gain", 0.5),
        lambda p: p.layers[1].settings.inner.update(a=3.0),
        lambda p: p.layers[1].table.fill(0.5),
        lambda p: p.layers[1].plain.data.fill_(1.5),
        lambda p: setattr(p.layers[1], "plain", p.layers[0].bias.abs().sum()),
        lambda p: setattr(p.layers[1], "offset", torch.ones(())),
        lambda p: setattr(p.layers[1], "late", 2),
        lambda p: delattr(p.layers[1], "late"),
        lambda p: setattr(p.layers[1], "function", torch.sin),
        lambda p: setattr(Scaled, "usual", 0.7),
        lambda p: globals().update(SHIFT=0.3),
        lambda p: handles.append(p.layers[0].register_forward_hook(lender.hook)),
        lambda p: setattr(lender, "factor", 0.5),
        lambda p: handles.pop().remove(),
        widen,
        reshape,
        lambda p: prune.l1_unstructured(p.layers[0], "weight", 0.5),
        lambda p: prune.remove(p.layers[0], "weight"),
        lambda p: setattr(p.layers[0], "bias", nn.Parameter(torch.randn(6))),
        lambda p: setattr(p.layers[1], "function", functools.partial(torch.mul, other=p.layers[0].bias)),
        lambda p: Reporting(),
    ]


JOB = SamplerConfig(EnvMaker("CartPole-v1", {}), 2, 3, seed=0)


@pytest.fixture(autouse=True)
def _restored(monkeypatch, no_kernels):
    monkeypatch.setattr(Scaled, "usual", 1.0)
    monkeypatch.setitem(globals(), "SHIFT", 0.0)


def require_to_follow(sampler, edits, ahead=0, before_receiving=lambda turn: None):
    policy, expected = Reporting(), []
    probe = torch.randn(2, 4)
    policy.layers.register_forward_pre_hook(lambda _, given: probe + 0 * given[0])
    with contextlib.closing(sampler):
        sampler.start(policy)
        for turn, edit in enumerate([lambda p: None, *edits, *[lambda p: None] * (ahead + 1)]):
            if isinstance(other := edit(policy), Reporting):
                other.layers._forward_pre_hooks, policy = policy.layers._forward_pre_hooks, other
            for weight in policy.parameters():
                weight.data = weight.data * 1.01
            sampler.follow(policy)
            sampler.request()
            with acting_mode(policy):
                expected.append(policy.layers(probe))
            if turn >= ahead:
                before_receiving(turn)
                seen = torch.tensor(sampler.receive()[0]["seen",])
                assert_close(seen, expected[turn - ahead].expand_as(seen), msg=f"After change {turn - ahead}")


@pytest.mark.parametrize(
    ("make", "compiled", "ahead"),
    [
        pytest.param(SerialSampler, False, 0, id="serial"),
        pytest.param(SerialSampler, True, 0, id="serial, compiled"),
        pytest.param(lambda job: ParallelSampler(job, [None]), True, 0, id="a worker"),
        pytest.param(lambda job: ParallelSampler(job, [None]), False, 2, id="a worker, ahead"),
    ],
)
def test_every_kind_of_change_reaches_the_actor(make, compiled, ahead):
    require_to_follow(make(dataclasses.replace(JOB, compiled=compiled, ahead=ahead)), changes(), ahead)


def test_a_parametrisation_reaches_the_actor():
    edits = [lambda p: parametrize.register_parametrization(p.layers[0], "weight", nn.Tanh())]
    require_to_follow(SerialSampler(dataclasses.replace(JOB, compiled=True)), edits)


def test_a_closure_in_a_worker_holds_that_workers_layer_and_the_latest_settings():
    gain = [1.0]

    def enclose(policy):
        layer = policy.layers[0]
        policy.layers[1].function = lambda rows: rows * layer.bias.sum() * gain[0]

    require_to_follow(
        ParallelSampler(JOB, [None]), [enclose, lambda p: None, lambda p: gain.__setitem__(0, 3.0)]
    )


def test_a_replacement_worker_gets_the_policy_as_it_was_at_each_request():
    sampler = ParallelSampler(dataclasses.replace(JOB, ahead=1), [None], FaultTolerance(restarts=3))
    require_to_follow(sampler, changes(), 1, lambda turn: turn in (4, 13, 17) and workers()[0].kill())


def test_an_actors_own_state_outlasts_a_change_to_something_else():
    class Counting(Reporting):
        steps, gain = 0, 1

        def act(self, step, state, explore):
            self.steps += 1
            return step.first.long(), {}, {"seen": torch.full((2,), self.gain * self.steps)}

    policy, seen = Counting(), []
    with contextlib.closing(SerialSampler(dataclasses.replace(JOB, compiled=True))) as sampler:
        sampler.start(policy)
        for policy.gain in (1, -1):
            sampler.follow(policy)
            sampler.request()
            seen += sampler.receive()[0]["seen",][:, 0].tolist()
    assert seen == [2, 3, 4, -5, -6, -7]  # The first step was a rehearsal.


@pytest.mark.parametrize("hold", [lambda lock: [lock], lambda lock: lambda: lock])
def test_what_cannot_reach_a_worker_is_refused_by_name(hold):
    edits = [lambda p: setattr(p.layers[1], "guard", hold(threading.Lock()))]
    with pytest.raises(TypeError, match=r"`Scaled.guard` cannot be .* outside the policy"):
        require_to_follow(ParallelSampler(JOB, [None]), edits)


@pytest.mark.parametrize("sampler", ["serial", "parallel", "batched"])
def test_an_encoders_attribute_that_a_callback_sets_acts_in_the_next_rollout(sampler):
    class Closing(PPOModule):
        def on_train_batch_end(self, *_):
            distinct.append(len(self.latest_batch["log_prob"].unique()))
            self.policy.encoder.network.gain = 0.0

    distinct = []
    data = small_data(sampler=sampler, num_workers=int(sampler != "serial"))
    fit(small_ppo(Closing, encoder=lambda _: Scaled(), compiled=True), data)
    assert distinct[0] > 20 and distinct[1] <= 2


def test_a_policy_that_keeps_its_outputs_and_has_a_callbacks_hook_is_trained_and_evaluated():
    class Keeping(nn.Linear):
        def forward(self, rows):
            self.kept = {"outputs": [super().forward(rows)]}
            return self.kept["outputs"][0]

    class Watching(Evaluation):
        def on_train_start(self, trainer, module):
            self.trainer, self.modes = trainer, set()
            module.policy.encoder.register_forward_hook(self.hook)

        def hook(self, layer, given, result):
            self.modes.add(layer.training)

    module = fit(
        small_ppo(encoder=lambda _: Keeping(4, 3), compiled=True),
        small_data(),
        watching := Watching(episodes=1),
    )
    assert watching.modes == {True, False} and "eval/return" in module.trainer.callback_metrics
