"""When a program compiles, when it gives up, and what it says. `test_differential.py` compares results."""

import builtins
import functools
import itertools
import random
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rl_lightning import DQNModule
from rl_lightning.compiler import program as program_module
from rl_lightning.compiler.cuda_graphs import Rerun
from rl_lightning.compiler.guards import disturb, undisturbed
from rl_lightning.compiler.program import CompiledProgram
from rl_lightning.compiler.recording import record
from tests.support.helpers import fit, small_data, tensors

pytestmark = pytest.mark.usefixtures("no_kernels")


class Owner(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))
        self.gain, self.calls, self.layer = 1.0, 0, nn.Identity()


def run(function, calls, between=lambda owner, call: None):
    owner, reasons = Owner(), []
    program = CompiledProgram(lambda: function(owner), compiled=True, on_fallback=reasons.append)
    for call in range(calls):
        between(owner, call)
        program()
    return owner.total.tolist(), reasons, program


TICKS = itertools.count()


def count_calls(owner):
    owner.calls += 1
    owner.total.fill_(owner.calls)


def rebind(owner):
    owner.total = owner.total + 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda owner: owner.total.add_(1 if owner.total[0] >= 0 else 5), "reads a tensor's value"),
        (lambda owner: owner.total.add_(min(owner.total.tolist()[0] + 1, 1)), "tolist"),
        (lambda owner: owner.total.add_(owner.total[owner.total >= 0].numel() / 2), "depends on the data"),
        (lambda owner: owner.total.add_(1 + 0 * next(TICKS)), "`TICKS`"),
        (lambda owner: owner.total.add_(1 + 0 * random.random()), "`random.random`"),
        (lambda owner: print(end="") or owner.total.add_(1), "`print`,"),
        (count_calls, "Owner.calls"),
        (rebind, "Owner.total"),
    ],
)
def test_what_cannot_be_compiled_runs_eagerly_and_says_why(function, reason):
    total, reasons, program = run(function, 10)
    assert total == [10, 10] and program.executable is None
    assert len(reasons) == 1 and reason in reasons[0]


def test_a_cache_that_the_first_call_fills_does_not_stop_compiling():
    def function(owner):
        if not hasattr(owner, "table"):
            owner.table = torch.full((2,), 1 + 0 * random.random())
        owner.total.add_(owner.table)

    total, reasons, program = run(function, 5)
    assert total == [5, 5] and program.executable is not None and not reasons


def test_a_number_that_changes_at_every_call_pauses_recording_only_while_it_does():
    def anneal(owner, call):
        owner.gain = float(min(call, 30))

    total, reasons, program = run(lambda owner: owner.total.add_(owner.gain), 150, anneal)
    assert total == [sum(min(call, 30) for call in range(150))] * 2
    assert len(reasons) == 1 and "`Owner.gain` keeps changing" in reasons[0]
    assert program.executable is not None


@pytest.mark.parametrize(("needs_builds", "gives_up"), [(False, False), (True, True)])
def test_a_change_every_hundred_calls_repays_a_recording_but_not_a_build(needs_builds, gives_up, monkeypatch):
    class Numbered(program_module.NativeProgram):
        def __init__(self, recording):
            super().__init__(recording)
            self.source = str(needs_builds and next(TICKS))

    def anneal(owner, call):
        owner.gain = call // 100

    monkeypatch.setattr(program_module, "NativeProgram", Numbered)
    total, reasons, _ = run(lambda owner: owner.total.add_(owner.gain), 1000, anneal)
    assert total == [4500, 4500] and bool(reasons) == gives_up


def test_an_equal_number_or_an_attribute_that_nothing_reads_keeps_the_recording():
    _, _, program = run(lambda owner: owner.total.add_(owner.gain), 2)
    built, owner = program.executable, program._function.__closure__[1].cell_contents
    owner.gain, owner.calls, owner.other = float("1"), 5, []
    program()
    assert built is not None and program.executable is built


def test_code_of_the_users_within_an_undisturbed_block_has_the_layers_checked_again():
    def hook(owner, call):
        if call == 5:
            owner.layer.register_forward_hook(lambda _, given, result: result + 10)
            disturb()

    with undisturbed():
        total, _, _ = run(lambda owner: owner.total.add_(owner.layer(torch.ones(2))), 10, hook)
    assert total == [60, 60]


def test_a_users_learn_may_change_the_network_between_any_two_updates():
    class Shrinking(DQNModule):
        def learn(self, batch):
            super().learn(batch)
            if self.updates % 9 == 8:
                for weight in self.policy.parameters():
                    weight.data = 0.8 * weight.data

    settings = {"hidden_sizes": [8], "batch_size": 8, "optimizer_kwargs": {"eps": 1e-4}}
    data = functools.partial(small_data, total_steps=256, rollout_steps=2, warmup_steps=32)
    runs = [fit(Shrinking(compiled=each, **settings), data()) for each in (False, True)]
    assert runs[0].updates > 20
    assert_close(*map(tensors, runs), atol=1e-5, rtol=1e-4)


def test_code_under_torch_compile_is_run_rightly():
    double = torch.compile(lambda values: 2 * values, backend="eager")
    assert run(lambda owner: owner.total.add_(double(torch.ones(2))), 5)[0] == [10, 10]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_encoder_trains_as_a_plain_one_does():
    def trained(wrap):
        module = DQNModule(encoder=lambda _: wrap(nn.Linear(4, 3)), hidden_sizes=[4], compiled=True)
        return tensors(fit(module, small_data(warmup_steps=32)))

    assert_close(trained(torch.jit.script), trained(lambda layer: layer))


def test_a_module_that_is_first_imported_in_a_recording_gets_the_true_builtins(tmp_path, monkeypatch):
    (tmp_path / "late_import.py").write_text("kept = getattr")
    monkeypatch.syspath_prepend(tmp_path)
    record(lambda: __import__("late_import"))
    assert sys.modules.pop("late_import").kept is getattr


def test_recording_leaves_no_trace_even_after_an_error():
    before = sys.gettrace(), builtins.getattr
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile turns it off for good.
    with pytest.raises(ZeroDivisionError):
        run(lambda owner: 1 / 0, 1)
    assert (sys.gettrace(), builtins.getattr) == before
    assert torch.distributions.Distribution._validate_args


def test_a_literal_on_another_device_is_not_read_as_host_memory():
    total = torch.zeros(2, device="meta")
    recording = record(lambda: total.add_(torch.tensor([1.0, 2.0], device="meta")), total.device)
    assert recording.obstacle is None and recording.calls[-1].name == "add_"


def test_a_recording_that_would_hold_too_much_lets_go_and_finishes(monkeypatch):
    monkeypatch.setattr("rl_lightning.compiler.recording._MOST_BYTES", 10_000)
    total = torch.zeros(1000)
    recording = record(lambda: [total.copy_(total + 1) for _ in range(5)])
    assert "gigabyte" in recording.obstacle and not recording.calls and total[0] == 5


def test_what_a_graph_captures_repeats_the_operations_and_keeps_no_intermediate_result():
    network, rows = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(5, 3)
    found = torch.zeros(4, 3)

    def gradient():
        loss = network(rows * torch.tensor(1.0).add_(1))[1:].square().mean()
        found.copy_(torch.autograd.grad(loss, network[0].weight)[0])

    recording = record(gradient)
    made = [
        each.untyped_storage()._weak_ref()
        for call in recording.calls[1:]
        for each in call.results
        if each is not None
    ]
    rerun = Rerun(recording)
    assert made and all(map(torch.UntypedStorage._expired, made))
    for _ in range(2):
        rows.normal_()
        rerun()
        repeated = found.clone()
        gradient()
        assert_close(repeated, found)
