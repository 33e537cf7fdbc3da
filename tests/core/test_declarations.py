"""A setting that is declared once is an argument, a check, a line of help and a part of checkpoints."""

import inspect
from typing import Literal

import pytest
import torch

import rl_lightning
from rl_lightning import Addon, PPOModule, load, setting
from rl_lightning.callbacks import Snapshot
from tests.support.helpers import fit, small_data, small_ppo
from tests.support.modules import MODULES


class Penalised(PPOModule):
    """PPO with small values."""

    penalty: float = setting(0.1, "the weight of the values' square.", low=0, scheduled=True)
    power: int = setting(2, "its exponent.", high=4)
    reduction: Literal["mean", "sum"] = setting("mean", "over a minibatch.")
    widths: tuple[int, ...] | None = setting(None, "of nothing.", until="built")
    gamma = 0.9
    omits = ("target_kl",)

    def losses(self, batch, outputs):
        penalty = self.penalty * getattr(outputs.value**self.power, self.reduction)()
        weight = torch.as_tensor(self.penalty).clone()
        return super().losses(batch, outputs) | {"penalty": penalty, "train/weight": weight}


def test_the_signature_and_the_help_hold_own_and_inherited_settings():
    parameters = inspect.signature(Penalised).parameters
    assert list(parameters)[:4] == ["penalty", "power", "reduction", "widths"]
    assert {each.kind for each in parameters.values()} == {inspect.Parameter.KEYWORD_ONLY}
    assert (parameters["gamma"].default, parameters["n_epochs"].default) == (0.9, 10)
    assert "target_kl" not in parameters and "target_kl" not in Penalised.__doc__
    assert Penalised.__doc__.startswith("PPO with small values.\n\nArgs:\n    penalty: the weight")
    assert "gamma: the discount." in Penalised.__doc__
    assert (PPOModule().gamma, Penalised().gamma, Penalised(power=3.0).power) == (0.99, 0.9, 3)


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("penalty", -1, "penalty must be a finite number of at least 0"),
        ("penalty", "linear:1:-1", "at least 0"),
        ("power", 5, "power must be a whole number from 1 to 4"),
        ("reduction", "men", "Did you mean 'mean'"),
        ("widths", 3, "list of layer widths"),
        ("target_kl", 0.1, "Penalised has no use for target_kl"),
    ],
)
def test_the_constructor_and_an_assignment_refuse_alike(name, value, problem):
    with pytest.raises((ValueError, TypeError), match=problem):
        Penalised(**{name: value})
    with pytest.raises((ValueError, AttributeError), match=problem):
        setattr(Penalised(), name, value)


def test_a_schedule_is_followed_without_compiling_again_and_is_stored(notices):
    module = small_ppo(Penalised, penalty="linear:1:0", reduction="sum", compiled=True)
    fit(module, small_data(total_steps=128), Snapshot(dirpath="run"))
    assert module.step_metrics["train/weight"] == 0.25 and not any("eagerly" in each for each in notices)
    loaded = load("run/last.ckpt")
    assert (loaded.penalty(0.5), loaded.reduction) == (0.5, "sum")


def test_a_module_loads_without_a_schedule_that_its_checkpoint_could_not_hold():
    fit(small_ppo(Penalised, penalty=lambda left: left), small_data(), Snapshot(dirpath="run"))
    with pytest.raises(ValueError, match="penalty cannot be restored"):
        fit(load("run/last.ckpt"), small_data(total_steps=128))


def test_a_hand_written_constructor_hands_on_its_classs_own_settings():
    class Scaled(Addon):
        scale: float = setting(1.0, "of nothing.")

        def __init__(self, name, **settings):
            super().__init__(**settings)
            self.name = name

    assert Scaled("one", scale=2).scale == 2.0
    with pytest.raises(TypeError, match="no argument 'scales'"):
        Scaled("one", scales=2)


def test_omitting_what_is_no_setting_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'gamma'"):
        type("Wrong", (PPOModule,), {"omits": ("gama",)})


@pytest.mark.parametrize("name", MODULES)
def test_every_setting_is_described_and_no_algorithm_is_more_than_a_variant_of_one_other(name):
    kind = getattr(rl_lightning, name)
    assert all(each.description for each in kind.declared_settings.values())
    assert sum(each.__name__ in MODULES for each in kind.__mro__) <= 2
