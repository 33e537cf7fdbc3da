import math

import pytest
import torch
from torch.testing import assert_close

from rl_lightning.callbacks import Evaluation
from tests.support.helpers import Collections, MemoryLogger, fit, task_data
from tests.support.losses import BOX, built, constant, one_step, values
from tests.support.modules import Subject


def belief_from(module, steps, counts):
    encoder = module.policy.task_encoder
    return encoder.belief(encoder.absorb(encoder.initial_state(steps.shape[1]), steps, counts))


def test_the_belief_is_a_product_of_gaussians_over_the_steps_that_count():
    module = built("PEARLModule", BOX, BOX, latent_size=1)
    constant(module.policy.task_encoder.mlp, [2, math.log(1.5)])
    mean, log_std = belief_from(module, torch.zeros(3, 1, 4), torch.tensor([[True], [False], [True]]))
    assert (mean.item(), log_std.exp().item()) == pytest.approx((1.5, 0.5))


def test_the_explorer_is_paid_for_information_and_only_critics_and_kl_train_the_belief():
    subject = Subject("PEARLModule")
    module = fit(subject.module(latent_size=1), task_data())
    batch = one_step(
        observation=[0.0] * 3, next_observation=[0.0] * 3, reward=9.0, discount=0, is_adapting=True
    )
    batch = batch.expand(1, 8).clone()
    batch["context"] = batch.apply(lambda field: field.unsqueeze(2).expand(1, 8, 2, *field.shape[2:]).clone())
    inferring = list(module.policy.task_encoder.parameters())
    for losses, moves_it in ((module.critic_losses, True), (module.actor_losses, False)):
        loss = sum(term.sum() for name, term in losses(batch, batch["observation"]).items() if name != "kl")
        assert (torch.autograd.grad(loss, inferring, allow_unused=True)[-1] is not None) == moves_it
    constant(module.policy.task_encoder.mlp, [2, math.log(3)])
    for mlp in module.explorer_critics.mlps:
        constant(mlp, 0)
    # Six steps of context leave a precision of 19 and a mean of 36 / 19, and a seventh makes it 22.
    gain = 0.5 * math.log(22 / 19)
    terms = values(module.critic_losses(batch, batch["observation"]))
    assert terms["explorer_critic"] == pytest.approx(gain**2, rel=1e-5)
    assert terms["kl"] == pytest.approx(0.01 * 0.5 * (1 / 19 + (36 / 19) ** 2 - 1 + math.log(19)))


@pytest.mark.parametrize("recurrent", [False, 4])
def test_acting_gathers_the_same_belief_as_learning_and_evaluation_adapts_first(recurrent):
    module = Subject("PEARLModule").module(
        recurrent=recurrent, learning_rate=0, addons=[kept := Collections()]
    )
    fit(module, task_data(), Evaluation(episodes=2), logger=(logger := MemoryLogger()))
    batch, state, reward = torch.cat(kept.seen), None, None
    assert batch["is_adapting"][:12, 0].tolist() == [True] * 6 + [False] * 3 + [True] * 3
    for step in batch[:9]:
        _, state = module.predict(step["observation"], state, step["first"], reward=reward)
        reward, state = step["reward"], (*state[:4], step["action"].numpy(), *state[5:])
    acted = module.policy.task_encoder.belief({"evidence": torch.tensor(state[5])})
    assert_close(acted, belief_from(module, module.describe(batch[:9], (9, 3)), batch["is_adapting"][:9]))
    assert logger.series("eval/first_return")[60] == 40.5 and logger.series("eval/length")[60] == 3
