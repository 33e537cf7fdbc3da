"""What each preset's numbers come to over a whole run. Nothing is trained, and no env is made."""

import math
import pydoc
import re
from typing import NamedTuple

import numpy as np
import pytest
from gymnasium import spaces

from benchmarks import records
from benchmarks.learning.__main__ import CHECKS
from rl_lightning import CategoricalDQNModule, DQNModule
from rl_lightning.core import configs
from rl_lightning.core.specs import Spec
from rl_lightning.datamodules.replay_plan import ReplayArguments, ReplayPlan
from rl_lightning.experiments import presets

# A passed check says more than a rule of thumb for the number of updates.
SHOWN_TO_LEARN = {
    check.preset
    for name, entry in records.read("learning").items()
    for check, row in zip(CHECKS.get(name, ()), entry["results"], strict=False)
    if row["passes"] and "data.total_steps" not in (check.changes or {})
}


class Totals(NamedTuple):
    steps: int
    """Env steps, or on stored data, updates."""
    updates: float
    warmup_steps: int = 0
    capacity: int | None = None


def made(part):
    settings = dict(part.get("init_args", {}))
    settings.pop("encoder", None)  # It has no part in the arithmetic, and may name a file.
    if "addons" in settings:
        settings["addons"] = [made(addon) for addon in settings["addons"]]
    return pydoc.locate(part["class_path"])(**settings)


def totals_of(module, data):
    steps = int(data["total_steps"])
    if "path" in data:
        return Totals(steps, steps)
    needs = module.data_needs()
    num_envs, length = data.get("num_envs", needs.num_envs), data.get("rollout_steps", needs.rollout_steps)
    if needs.replay is None:
        return Totals(steps, steps / (num_envs * length) * module.updates_per_collection(length, num_envs))
    given = ReplayArguments(*map(data.get, ReplayArguments._fields))
    plan = ReplayPlan(given, needs.replay, num_envs * length, ranks=1)
    updates = (steps - plan.warmup_steps) * plan.ratio / plan.samples_per_update
    return Totals(steps, updates, plan.warmup_steps, given.replay_capacity or needs.replay.capacity)


def read(name):
    config = configs.read(presets.find(name))
    module = made(config["model"])
    return module, config["data"], totals_of(module, config["data"])


def target_copies(module, totals):
    return (totals.steps - totals.warmup_steps) / module.target_update_interval


@pytest.mark.parametrize("name", presets.paths())
def test_a_presets_numbers_fit_its_budget(name):
    module, data, totals = read(name)
    is_atari = re.search("ALE/|NoFrameskip|envpool/Pong", data.get("env", ""))
    assert totals.updates >= (20_000 if is_atari else 400) or name in SHOWN_TO_LEARN
    assert totals.warmup_steps <= totals.steps / 4
    if totals.capacity is not None:
        assert totals.capacity >= max(totals.warmup_steps, 10 * module.data_needs().replay.samples_per_update)

    # Values go `n_step` steps further back each time that the target catches up.
    if isinstance(module, DQNModule):
        copies = target_copies(module, totals)
        assert copies * module.tau * module.n_step >= max(20, 0.5 / (1 - module.gamma))
        assert totals.updates / copies / module.tau >= 20
        assert totals.warmup_steps < module.exploration_fraction * totals.steps <= totals.steps / 2
    elif totals.capacity is not None and hasattr(module, "tau"):
        every = getattr(module, "policy_delay", 1) * getattr(module, "target_update_interval", 1)
        assert totals.updates / every * module.tau >= 10

    for schedule in module.schedules():
        assert schedule.is_constant or max(schedule(1.0), schedule(0.5)) > 0, schedule.name
    assert module.optimization.learning_rate(1.0) > 0


@pytest.mark.parametrize("name", presets.paths())
def test_a_budget_in_a_presets_title_is_the_one_that_it_runs(name):
    title = presets.find(name).read_text().splitlines()[0]
    if stated := re.search(r"([\d.]+)([kM]) (?:random )?(steps|frames)", title):
        data = configs.read(presets.find(name))["data"]
        repeat = 4 if "ALE/" in data["env"] else data.get("env_kwargs", {}).get("action_repeat", 1)
        count = data["total_steps"] * (repeat if stated[3] == "frames" else 1)
        assert count == round(float(stated[1]) * {"k": 1e3, "M": 1e6}[stated[2]])


def test_r2d1_on_pong_trains_as_much_as_rlpyts():
    """Its 32 sequences of 40 + 80 steps, at a ratio of 4, make an update every 960 steps."""
    module, _, totals = read("r2d1-pong")
    assert (totals.steps, totals.warmup_steps, totals.capacity) == (100_000_000, 100_000, 1_000_000)
    assert totals.updates == pytest.approx((100_000_000 - 100_000) / 960, rel=1e-3)
    assert totals.updates / target_copies(module, totals) == pytest.approx(2500, rel=1e-3)
    assert module.exploration_fraction * totals.steps == 1_000_000


def test_ataris_atoms_are_the_papers():
    module = CategoricalDQNModule()
    module.build(Spec(spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6)))
    assert module.policy.head.support.numpy() == pytest.approx(np.linspace(-10, 10, 51), abs=1e-6)


def test_acrobots_atoms_span_its_returns_and_no_more():
    module, _, _ = read("categorical-dqn-acrobot")
    assert math.isclose(module.v_min, -1 / (1 - module.gamma)) and module.v_max == 0
