"""DQN, categorical DQN and R2D1."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import tensor

from rl_lightning import CategoricalDQNModule, DQNModule, R2D1Module, SamplerDataModule, load
from rl_lightning.callbacks import Snapshot
from tests.support.envs import AnySpaces
from tests.support.helpers import KeepReplay, MemoryLogger, arms_data, fit, trainer
from tests.support.losses import listed, on_one_number, set_linear, transitions

PROMISES = Path(__file__).parents[1] / "promises"


@pytest.mark.parametrize(("double", "future"), [(False, 20), (True, 6)])
def test_dqn(double, future):
    module = on_one_number(DQNModule, spaces.Discrete(3), double=double)
    set_linear(module.policy.head.per_action, [[0.5], [2.0], [9.0]], [0.0] * 3)
    set_linear(module.target.head.per_action, [[10.0], [3.0], [99.0]], [0.0] * 3)
    batch = transitions(
        action=[1, 0],
        reward=[1.0, 1.0],
        discount=[0.9, 0.0],
        weight=[0.5, 1.0],
        next_action_mask=[[True, True, False]] * 2,
    )
    terms = listed(module.losses(batch, module.encode(batch)))
    error = 1 + 0.9 * future - 2
    assert terms["priority"] == pytest.approx([error, 0.5])
    assert terms["value"] == pytest.approx((0.5 * (error - 0.5) + 0.125) / 2)


def test_categorical_dqn():
    module = on_one_number(CategoricalDQNModule, spaces.Discrete(2), n_atoms=3, v_min=-1, v_max=1)
    set_linear(module.policy.head.per_action, [[0.0]] * 6, [*map(math.log, [0.2, 0.3, 0.5]), 0, 0, 0])
    set_linear(module.target.head.per_action, [[0.0]] * 6, [0, 0, 0, -99, math.log(0.6), math.log(0.4)])
    batch = transitions(
        action=[0], reward=[-0.5], discount=[0.5], weight=[2.0], next_action_mask=[[True, True]]
    )
    # The second action is the better. Its returns 0 and 1 become -0.5 and 0, so the target is (0.3, 0.7, 0).
    terms = listed(module.losses(batch, module.encode(batch)))
    assert terms["value"] == pytest.approx(-2 * (0.3 * math.log(0.2) + 0.7 * math.log(0.3)))
    assert terms["priority"] == pytest.approx([0.3 * math.log(0.3 / 0.2) + 0.7 * math.log(0.7 / 0.3)])
    assert terms["train/value"] == pytest.approx(0.3)


def sequence():
    """One step of burn-in, two trained steps that end in a time limit, and the final observation."""
    fields = {
        "observation": [[7.0], [1.0], [2.0], [3.0], [3.0]],
        "action": [0, 1, 0, 0, 0],
        "reward": [50.0, 1.0, 1.0, 0.0, 0.0],
        "valid": [True, True, True, False, False],
        "action_mask": [[True, True]] * 5,
        "weight": [0.5] * 5,
        "previous_action": [0] * 5,
        "previous_reward": [0.0] * 5,
        **dict.fromkeys(["first", "terminated"], (False,) * 5),
    }
    return TensorDict({key: tensor(values)[:, None] for key, values in fields.items()}, [5, 1])


def test_r2d1():
    shape = {"burn_in": 1, "sequence_length": 3, "n_step": 1, "gamma": 0.5}
    module = on_one_number(R2D1Module, spaces.Discrete(2), recurrent=False, dueling=False, **shape)
    set_linear(module.policy.head.per_action, [[1.0], [0.5]], [0.0, 0.0])
    # The trained network picks action 0, whose rescaled values are those of 3 at 2 and of 8 at 3.
    set_linear(module.target.head.per_action, [[1.005], [9.0]], [-1.007, 0.0])
    errors = [abs(value - (math.sqrt(1 + total) - 1 + total / 1000)) for value, total in [(0.5, 2.5), (2, 5)]]
    priority = 0.9 * max(errors) + 0.1 * sum(errors) / 2
    batch = sequence()
    terms = listed(module.losses(batch, module.encode(batch)))
    assert terms["value"] == pytest.approx(0.5 * 0.5 * (errors[0] ** 2 + errors[1] ** 2) / 2, rel=1e-4)
    assert terms["priority"] == pytest.approx([priority], rel=1e-4)
    batch["value"], batch["best_value"] = tensor([[9, 0.5, 2, 9, 9], [9, 9, 1.003, 2.008, 9]])[..., None]
    arrays = {(key,): field.numpy() for key, field in batch.items()}
    assert module.first_priorities(arrays).tolist() == pytest.approx([priority], rel=1e-4)


def test_a_burn_in_shapes_the_memory_but_gets_no_gradient():
    module = on_one_number(
        R2D1Module, spaces.Discrete(2), recurrent=4, burn_in=1, sequence_length=3, n_step=1
    )
    batch = sequence().set("state", {name: torch.ones(5, 1, 4) for name in ("hidden", "cell")})
    observation = batch["observation"].requires_grad_()
    loss = module.losses(batch, module.encode(batch))["value"]
    assert (torch.autograd.grad(loss, observation)[0].flatten() != 0).tolist() == [
        False,
        True,
        True,
        False,
        False,
    ]
    batch["observation"] = observation.detach().index_fill(0, tensor(0), -7)
    assert module.losses(batch, module.encode(batch))["value"] != loss


def action_values(module):
    return module.policy.head.values(module.policy.encoder(torch.ones(1, 1)))[0].tolist()


@pytest.mark.parametrize(
    ("pays", "settings"), [((200, 1000), {"compiled": True}), ((-1000, -200), {"dueling": True})]
)
def test_returns_beyond_the_atoms_are_learned_and_stored(pays, settings):
    module = fit(
        CategoricalDQNModule(learning_rate=3e-3, **settings), arms_data(pays), Snapshot(dirpath="run")
    )
    assert action_values(module) == pytest.approx(pays, abs=30)
    assert action_values(load("run/last.ckpt")) == action_values(module)
    with pytest.raises(ValueError, match=r"v_max=10\.0"):
        trainer().fit(CategoricalDQNModule(v_max=50, **settings), arms_data(pays), ckpt_path="run/last.ckpt")


def test_small_rewards_that_add_up_to_more_than_the_atoms_widen_them():
    settings = {"gamma": 0.9, "n_step": 1, "target_update_interval": 20, "learning_rate": 5e-3}
    module = CategoricalDQNModule(v_min=0, v_max=10, n_atoms=21, compiled=True, **settings)
    fit(module, arms_data((2, 2), ends=False, total_steps=3000))
    assert action_values(module) == pytest.approx([20, 20], abs=1)


@pytest.mark.parametrize(("pays", "settings"), [((-10, 10), {}), ((200, 1000), {"clip_returns": True})])
def test_the_atoms_stay_where_returns_fit_or_are_to_be_clipped(pays, settings):
    module = fit(CategoricalDQNModule(hidden_sizes=[8], **settings), arms_data(pays, total_steps=300))
    assert module.policy.head.support[[0, -1]].tolist() == [-10, 10]


@pytest.mark.parametrize("path", sorted(PROMISES.glob("v[123]/CategoricalDQNModule.ckpt")))
def test_a_module_that_is_given_no_range_resumes_with_the_checkpoints(path):
    stored = load(path)
    settings = {name: value for name, value in stored.init_arguments.items() if not name.startswith("v_")}
    for total_steps in (128, 160):  # The second time, from a checkpoint that names no range either.
        module = CategoricalDQNModule(**settings)
        sizes = {"num_envs": 2, "total_steps": total_steps, "warmup_steps": 16}
        data = SamplerDataModule(stored.task["env"], env_kwargs=stored.task["kwargs"], **sizes)
        trainer(Snapshot(dirpath="run")).fit(module, data, ckpt_path=path)
        path = "run/last.ckpt"
        for each in (module, load(path)):
            assert each.policy.head.support[[0, -1]].tolist() == [-100, 100]
            assert each.env_steps == total_steps and each.updates > stored.updates


def test_epsilon_falls_on_schedule_and_spreads_over_the_envs():
    logger, keep = MemoryLogger(), KeepReplay()
    settings = {"exploration_fraction": 0.02, "exploration_final_eps": 0.5, "exploration_spread": 2}
    module = DQNModule(learning_rate=0, hidden_sizes=[], compiled=True, **settings)
    sizes = {"num_envs": 3, "rollout_steps": 50, "total_steps": 30_000, "steps_per_epoch": 300}
    constant = spaces.Box(0, 0, (1,))
    fit(
        module,
        SamplerDataModule(lambda: AnySpaces(constant), replay_ratio=0, seed=0, **sizes),
        keep,
        logger=logger,
    )
    assert [logger.series("train/epsilon")[step] for step in (300, 600, 900)] == [0.75, 0.5, 0.5]
    actions = keep.replay.storage.fields["action",].reshape(3, -1)[:, 200:10_000]
    explored = 2 * (actions != module.predict(np.zeros(1))[0]).mean(1)
    assert explored == pytest.approx([0.5, 0.25, 0.125], abs=0.025)
