"""DDPG and TD3."""

import math

import pytest
import torch
from gymnasium import spaces

from rl_lightning import DDPGModule, TD3Module
from tests.support.losses import on_one_number, set_linear, with_known_critics


@pytest.mark.parametrize(
    ("module_class", "next_action", "values"), [(DDPGModule, 0.25, [1.5]), (TD3Module, 0.75, [1.5, 3])]
)
def test_ddpg_and_td3(module_class, next_action, values, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.full_like(like, 4))  # 0.8, clipped to 0.5.
    module = on_one_number(module_class, spaces.Box(-2, 2))
    set_linear(module.policy.mlp, [[0.0]], [math.atanh(-0.5)])
    set_linear(module.target_policy.mlp, [[0.0]], [math.atanh(0.25)])
    critic, actor = with_known_critics(module)
    errors = [1 + 0.9 * (20 + 4 * next_action) - value for value in values]
    assert critic["critic"] == pytest.approx(0.5 * sum(error**2 for error in errors))
    assert critic["priority"] == pytest.approx([sum(errors) / len(errors)])
    assert actor == pytest.approx({"actor": -0.5})
