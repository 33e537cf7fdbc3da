"""SAC, discrete SAC, SAC-V and VIREL."""

import math

import pytest
import torch
from gymnasium import spaces

from rl_lightning import SACModule
from tests.support.losses import (
    BOX,
    built,
    constant,
    on_one_number,
    one_step,
    set_linear,
    values,
    with_known_critics,
)


@pytest.mark.parametrize("ent_coef", [0.2, "auto_0.2"])
def test_sac(ent_coef, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    module = on_one_number(SACModule, spaces.Box(-2, 2), ent_coef=ent_coef, reward_scale=5)
    set_linear(module.policy.mlp, [[0.0], [0.0]], [math.atanh(0.5), 0.0])
    critic, actor = with_known_critics(module)
    log_prob = -0.5 * math.log(2 * math.pi) - math.log(0.75)
    target = 5 + 0.9 * (22 - 0.2 * log_prob)
    assert critic["critic"] == pytest.approx(0.5 * 0.5 * ((target - 1.5) ** 2 + (target - 3) ** 2))
    assert actor["actor"] == pytest.approx(0.2 * log_prob - 1.5)
    assert actor.get("temperature") == (
        None if ent_coef == 0.2 else pytest.approx(math.log(0.2) * (1 - log_prob))
    )


@pytest.mark.parametrize(("name", "value_target"), [("SACVModule", 2 + 0.5 * 4), ("VIRELModule", 2)])
def test_q_bootstraps_from_v_and_only_sacs_v_holds_entropy(name, value_target):
    module = built(name, BOX, BOX, ent_coef=0.5)
    module.policy.sample = lambda features: (torch.zeros(1, 1, 1), torch.full((1, 1), -4.0))
    for network, output in zip(
        [*module.critics.mlps, module.value, module.target_value], [2, 3, 7, 8], strict=True
    ):
        constant(network, output)
    batch = one_step(reward=1, discount=0.5)
    terms = values(module.critic_losses(batch, batch["observation"]))
    assert (terms["critic"], terms["value"]) == (0.5 * (9 + 4), 0.5 * (7 - value_target) ** 2)
    assert values(module.actor_losses(batch, batch["observation"]))["actor"] == -4


def test_virels_temperature_follows_the_squared_residual():
    module = built("VIRELModule", BOX, BOX, ent_coef=0.5, residual_scale=0.1)
    for network in module.critics.mlps:
        constant(network, 3)
    module.critic_losses(one_step(reward=0, discount=0), torch.zeros(1, 1, 1))
    assert module.entropy_weight().item() == pytest.approx(0.99 * 0.5 + 0.01 * 0.1 * 9)


def test_discrete_sac_takes_exact_expectations_over_the_allowed_actions():
    module = built("DiscreteSACModule", BOX, spaces.Discrete(3), ent_coef=0.5)
    constant(module.policy.mlp, [0, math.log(3), 9])
    for critics in (module.critics, module.target_critics):
        constant(critics.mlps[0], [4, 9, 99]), constant(critics.mlps[1], [6, 8, 99])
    allowed = [True, True, False]
    batch = one_step(action=0, reward=1, discount=0.5, action_mask=allowed, next_action_mask=allowed)
    soft = 0.25 * 4 + 0.75 * 8 - 0.5 * (0.25 * math.log(0.25) + 0.75 * math.log(0.75))
    critic = 0.5 * ((4 - 1 - soft / 2) ** 2 + (6 - 1 - soft / 2) ** 2)
    assert values(module.critic_losses(batch, batch["observation"]))["critic"] == pytest.approx(critic)
    assert values(module.actor_losses(batch, batch["observation"]))["actor"] == pytest.approx(-soft)
