"""The programs in examples/."""

import ast
from pathlib import Path

import pytest

import rl_lightning
from examples.crossq import CrossQModule
from rl_lightning import callbacks, nn, testing
from tests.support.losses import BOX, constant, one_step, values

ROOT = Path(__file__).parents[2]


def test_crossq_is_short_and_uses_public_names_only():
    source = (ROOT / "examples/crossq.py").read_text()
    assert len(source.splitlines()) < 100
    public = {"rl_lightning": {*rl_lightning.__all__, "nn"}, "rl_lightning.callbacks": set(callbacks.__all__)}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rl_lightning"):
            assert {each.name for each in node.names} <= public[node.module]
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
            assert ast.unparse(node.value) != "nn" or node.attr in nn.__all__


def test_crossq_keeps_the_contract():
    testing.check_module(CrossQModule, hidden_sizes=[8], critic_hidden_sizes=[8], batch_size=8)


def test_crossqs_target_is_the_lowest_critics_own_with_no_gradient():
    module = CrossQModule(hidden_sizes=[], critic_hidden_sizes=[])
    module.build(nn.Spec(BOX, BOX))
    module.temperature.restart(1e-30)
    constant(module.critics.mlps[0], 4), constant(module.critics.mlps[1], 2)
    batch = one_step(reward=1.0, discount=0.25)
    terms = module.critic_losses(batch, batch["observation"])
    assert values(terms)["critic"] == pytest.approx(0.5 * (2.5**2 + 0.5**2))
    terms["critic"].backward()
    assert [each[-1].bias.grad.item() for each in module.critics.mlps] == pytest.approx([2.5, 0.5])
