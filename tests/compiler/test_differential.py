"""One script is run eagerly and compiled, with changes in mid-run, and every update must agree."""

import copy
import random

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from rl_lightning.core.seeding import seed_globals
from rl_lightning.nn.layers import target_copy
from rl_lightning.training.updates.targets import TargetUpdate
from rl_lightning.training.updates.update import Update
from tests.support.habits import CHANGES, EFFECTS, GUARDED, HIDDEN, PURE_EFFECTS, remove_hooks

HOLDERS, ALL_EFFECTS = GUARDED | HIDDEN, PURE_EFFECTS | EFFECTS


class World:
    def __init__(self, compiled, holders, effects):
        seed_globals(0)
        self.network = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 1))
        self.target = target_copy(self.network).eval()
        self.holders = {name: HOLDERS[name]() for name in holders}
        self.effects = [ALL_EFFECTS[name]() for name in effects]
        self.hooks = []
        self.optimizer = torch.optim.Adam(self.network.parameters(), 0.01, eps=1e-2)
        self.batch = TensorDict({"x": torch.randn(1, 8, 3), "valid": torch.ones(1, 8, dtype=bool)}, [1, 8])
        self.update = Update(self.losses, self.optimizer, compiled=compiled)
        self.targets = TargetUpdate({self.target: self.network}, 0.3, compiled)
        self.update.load(self.batch)

    def losses(self, rows):
        y = self.network(rows["x"]).view(-1)
        for run, _ in self.effects:
            y = run(y)
        terms = {name: read() * y.square().mean() for name, (read, _) in self.holders.items()}
        return {"error": (y - 1 - self.target(rows["x"]).view(-1) / 2).square().mean(), **terms}

    def change(self, name, value):
        self.holders[name][1](value) if name in self.holders else CHANGES[name](self)

    def weights(self):
        return [each.detach() for each in (*self.network.parameters(), *self.target.parameters())]

    def step(self, index):
        self.update.step(np.arange(4) + index % 5)
        self.targets()
        return {
            "terms": self.update.take_means(),
            "weights": copy.deepcopy(self.weights()),
            "optimiser": copy.deepcopy(self.optimizer.state_dict()["state"]),
            "effects": [copy.deepcopy(seen) for _, seen in self.effects],
            "random state": torch.get_rng_state(),
        }


def compare(steps, holders=(), effects=(), changes=None):
    """Returns which of the compiled run's updates were reruns. `changes` has a name and a value by step."""

    def run(compiled, guide=()):
        world, states, was_rerun = World(compiled, holders, effects), [], []
        try:
            for index in range(steps):
                if index in (changes or {}):
                    world.change(*changes[index])
                states.append(world.step(index))
                if guide:  # Or rounding errors would grow from one update to the next.
                    torch._foreach_copy_(world.weights(), guide[index]["weights"])
                was_rerun.append(any(each._reruns for each in world.update._gradient_programs.values()))
                was_rerun[-1] &= world.update.is_compiled
        finally:
            remove_hooks(world)
        return states, was_rerun

    expected, _ = run(False)
    found, was_rerun = run(True, expected)
    for index, pair in enumerate(zip(found, expected, strict=True)):
        story = f"Update {index} with {holders}, {effects} and {changes}"
        assert_close(*pair, atol=2e-5, rtol=2e-4, msg=lambda text, story=story: f"{story}: {text}")
    return was_rerun


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setenv("HABIT", "")


@pytest.mark.usefixtures("no_kernels")
class TestEach:
    @pytest.mark.parametrize("name", HOLDERS)
    def test_a_changed_number_takes_effect_however_it_is_held(self, name):
        was_rerun = compare(10, [name], changes={4: (name, 2.0), 6: (name, 3.0), 7: (name, 1.0)})
        assert name in HIDDEN or (was_rerun[3] and was_rerun[-1])

    @pytest.mark.parametrize("name", ALL_EFFECTS)
    def test_what_a_loss_does_on_the_side_happens_at_every_update(self, name):
        assert compare(16, effects=[name])[-1] == (name in PURE_EFFECTS)

    @pytest.mark.parametrize("name", CHANGES)
    def test_a_change_from_outside_takes_effect_at_the_next_update(self, name):
        was_rerun = compare(12, changes={4: (name, None), 8: ("hooks removed", None)})
        assert was_rerun[3] and (was_rerun[-1] or name in ("pruned", "parametrised"))


def generated(seed, steps):
    generator = random.Random(seed)
    is_pure = seed % 3
    holders = generator.sample(sorted(GUARDED if is_pure else HOLDERS), 3)
    effects = generator.sample(sorted(PURE_EFFECTS if is_pure else ALL_EFFECTS), 2)
    changes = {
        index: (
            generator.choice(generator.choice([holders, sorted(CHANGES)])),
            generator.choice([1.0, 2.0, 3.0]),
        )
        for index in generator.sample(range(3, steps), steps // 5)
    }
    return steps, holders, effects, dict(sorted(changes.items()))


@pytest.mark.parametrize("seed", range(12))
def test_generated_runs_agree(seed, no_kernels):
    assert any(compare(*generated(seed, 30))) or not seed % 3


def test_a_generated_run_agrees_in_native_code():
    assert any(compare(*generated(1, 15)))


def test_the_comparison_fails_if_a_stale_recording_is_used(no_kernels, monkeypatch):
    monkeypatch.setattr("rl_lightning.compiler.guards.Guards.hold", lambda self: True)
    with pytest.raises(AssertionError, match="Update 4 "):
        compare(6, ["global"], changes={4: ("global", 2.0)})


@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_that_a_target_network_lacks_is_refused_by_name(compiled, no_kernels):
    world = World(compiled, (), ())
    for index in range(3):
        world.step(index)
    world.network.append(nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"4\.bias\. Make the same change of layers in both"):
        world.step(3)
