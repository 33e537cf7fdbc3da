"""`check_module` passes a sound algorithm, and names the fault of each unsound one."""

import itertools

import pytest
import torch

from rl_lightning import setting
from rl_lightning.testing import check_module
from tests.support.envs import Masked
from tests.support.outside import Plain, QLearning, Reinforce


@pytest.mark.parametrize("kind", [Plain, Reinforce, QLearning])
def test_a_sound_algorithm_passes(kind, no_kernels):
    check_module(kind, data={"env": Masked})


class Uncounted(Plain):
    def learn(self, batch):
        super().learn(batch)
        self.updates = 0


class Unread(Reinforce):
    bonus: float = setting(0.1, "is never paid.")


class FixedSizes(Reinforce):
    def build_networks(self, spec):
        Plain.build_networks(self, spec)


class Unmasked(Reinforce):
    def build_networks(self, spec):
        super().build_networks(spec)
        act = self.policy.act
        self.policy.act = lambda step, *rest, **named: act(
            step._replace(action_mask=step.action_mask | self.is_trained), *rest, **named
        )

    is_trained = False

    def on_train_end(self):
        self.is_trained = True


class Unseeded(Reinforce):
    calls = itertools.count(1)

    def with_targets(self, batch):
        return super().with_targets(batch.set("reward", batch["reward"] * (next(self.calls) % 7 - 3)))


class Restarting(Reinforce):
    def make_updates(self):
        torch.nn.init.zeros_(self.policy.mlp[-1].bias)
        super().make_updates()


class Selecting(Plain):
    def learn(self, batch):
        super().learn(batch.select("observation", "action", "action_mask", "reward", "valid"))


class Unmindful(Reinforce):
    def mean(self, values, valid):
        return values.mean()


class Counting(Reinforce):
    def mean(self, values, valid):
        return super().mean(values, valid) * (self.env_steps > 0)


class Printing(Reinforce):
    def mean(self, values, valid):
        print(end="")
        return super().mean(values, valid)


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        (Uncounted, "has made no update"),
        (Unread, "accepts bonus and never reads it"),
        (FixedSizes, "accepts hidden_sizes and never reads it"),
        (Unmasked, "takes actions that the env's mask forbids"),
        (Unseeded, "gives two results for one seed"),
        (Restarting, "does not go on from its checkpoint"),
        (Selecting, "does not apply its addons"),
        (Unmindful, "learns from rows that are not `valid`"),
        (Printing, "runs an update eagerly"),
    ],
)
def test_a_fault_is_named(kind, fault, no_kernels):
    with pytest.raises(AssertionError, match=f"{kind.__name__} {fault}"):
        check_module(kind, data={"env": Masked} if kind is Unmasked else None)


def test_an_update_that_is_recorded_at_every_step_is_not_taken_for_compiled(no_kernels):
    with pytest.raises(AssertionError, match=r"again and again, because .* Counting\.env_steps"):
        check_module(Counting, data={"total_steps": 32})


def test_it_takes_a_class():
    with pytest.raises(TypeError, match="takes a subclass"):
        check_module(Reinforce())
