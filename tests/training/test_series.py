"""A rollout's updates and its values, run with no Python between their parts."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from rl_lightning import PPOModule
from rl_lightning.compiler import program, row_function
from rl_lightning.compiler.cuda_graphs import Rerun
from rl_lightning.compiler.row_function import RowFunction
from rl_lightning.nn import rollout_values
from rl_lightning.training import compiling
from rl_lightning.training.updates.update import Update, shuffled_columns
from tests.support.helpers import fit, small_data, small_ppo


class Fitting:
    def __init__(self, optimizer=torch.optim.Adam):
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        groups = [
            {"params": self.network[0].parameters(), "lr": 0.1},
            {"params": self.network[2].parameters()},
        ]
        self.optimizer = optimizer(groups, weight_decay=0.1)
        self.batch = TensorDict({"x": torch.randn(1, 10, 3), "valid": torch.ones(1, 10, dtype=bool)}, [1, 10])
        self.update = Update(self.losses, self.optimizer, max_grad_norm=0.1, compiled=True)
        self.update.load(self.batch)

    def losses(self, rows):
        return {"error": (self.network(rows["x"])[..., 0] - 1).square().mul(rows["valid"]).mean()}

    def state(self):
        return self.network.state_dict(), self.optimizer.state_dict()["state"], self.update.take_means()


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
def test_a_series_is_the_same_as_its_steps(optimizer, monkeypatch):
    minibatches = np.concatenate([shuffled_columns(10, 4) for _ in range(5)])
    singly, together, steps, step = Fitting(optimizer), Fitting(optimizer), [], Update.step
    for columns in [*minibatches, *minibatches]:
        singly.update.step(columns)
    monkeypatch.setattr(Update, "step", lambda *given: steps.append(step(*given)))
    together.update.step_through(minibatches)
    together.update.step_through(minibatches)
    assert len(steps) < 5
    assert_close(together.state(), singly.state(), atol=1e-7, rtol=1e-6)


def test_so_is_a_series_of_graphs(monkeypatch):
    """`Rerun` is what a CUDA graph captures."""
    minibatches = np.concatenate([shuffled_columns(10, 4) for _ in range(5)])
    native, graphs = Fitting(), Fitting()
    native.update.step_through(minibatches)
    monkeypatch.setattr(program, "NativeProgram", type("Graph", (Rerun,), {"source": ""}))
    graphs.update.step_through(minibatches)
    assert graphs.update.is_compiled
    assert_close(graphs.state(), native.state())


def test_a_series_stops_before_the_step_that_is_not_finite():
    minibatches = np.arange(10).reshape(5, 2)
    clean, spoiled = Fitting(), Fitting()
    spoiled.batch["x"][0, 8] = torch.nan
    clean.update.step_through(minibatches[:4])
    with pytest.raises(FloatingPointError, match="error is nan"):
        spoiled.update.step_through(minibatches)
    assert_close(spoiled.state(), clean.state())


def test_any_number_of_rows_goes_through_one_program(monkeypatch):
    monkeypatch.setattr(row_function, "_MOST_ROWS", 8)
    layer = nn.Linear(3, 2)
    function = RowFunction(lambda leaves: layer(leaves[0]) * leaves[1], compiled=True)
    for rows in (20, 1, 7, 23):
        leaves = torch.randn(rows, 3), torch.randn(rows, 1)
        assert_close(function(leaves), layer(leaves[0]) * leaves[1])
        with torch.no_grad():
            layer.weight.normal_()
    assert function._program.executable is not None


@pytest.mark.parametrize("compiled", [False, True])
def test_the_values_of_a_rollout_are_those_of_the_plain_pass(compiled, monkeypatch):
    class Checked(PPOModule):
        def values(self, batch):
            assert batch["truncated"][:-1].any()
            assert_close(found := super().values(batch), rollout_values(self.actor, self.critic, batch))
            (function,) = self._run.row_functions.values()
            were_compiled.append(function._program.executable is not None)
            return found

    for name in ("_WORK_THAT_REPAYS_GUARDS", "_WORK_THAT_REPAYS_A_BUILD"):
        monkeypatch.setattr(compiling, name, 0)
    were_compiled, data = [], small_data(total_steps=128, env_kwargs={"max_episode_steps": 5})
    fit(small_ppo(Checked, compiled=compiled, normalize_observations=True, learning_rate=0.01), data)
    assert were_compiled[-1] == compiled
