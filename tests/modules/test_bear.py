import math

import pytest
import torch

from tests.support.losses import BOX, built, constant, one_step, values


def test_bear_takes_the_best_of_pessimistic_values_and_raises_its_multiplier_beyond_the_limit():
    module = built("BEARModule", BOX, BOX, mmd_limit=0.1, kernel_width=0.5, target_samples=2)
    module._draws = lambda policy, features, count: torch.tensor([0.0, 1] * 2)[:count].view(-1, 1, 1)
    for mlp, (slope, offset) in zip(module.target_critics.mlps, [(2, 0), (-1, 7)], strict=True):
        constant(mlp, offset)
        mlp[0].weight.data[0, 1] = slope
    constant(module.critics.mlps[0], 1), constant(module.critics.mlps[1], 2)
    batch = one_step(reward=1, discount=0.5)
    # The two actions have the values (0, 7) and (2, 6), so the target is 1 + 0.5 * 3.
    assert values(module.critic_losses(batch, batch["observation"]))["critic"] == 1.5**2 + 0.5**2
    module.behaviour.sample = lambda features: torch.zeros(4, 1, 1)
    terms, discrepancy = module.actor_losses(batch, batch["observation"]), math.sqrt((1 - math.exp(-1)) / 2)
    assert values(terms)["actor"] == pytest.approx(discrepancy - 1, abs=1e-5)
    terms["multiplier"].backward()
    assert module.log_multiplier.grad.item() == pytest.approx(0.1 - discrepancy, abs=1e-5)
