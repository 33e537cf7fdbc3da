"""SAC-V, VIREL and PreQN."""

import math

import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch.testing import assert_close

from tests.helpers import NormEncoder, built, constant, one_step, values

BOX = spaces.Box(-1, 1, (1,))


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
    assert module.temperature().item() == pytest.approx(0.99 * 0.5 + 0.01 * 0.1 * 9)


@pytest.mark.parametrize("critic", ["sine", "relu", "linear"])
def test_the_gram_matrix_is_that_of_gradients_taken_one_by_one(critic):
    network = built(
        "PreQNModule", BOX, BOX, critic=critic, hidden_sizes=[5, 4], encoder=NormEncoder
    ).critic.eval()
    value, gram = network.gram(torch.randn(6, 1), torch.randn(6, 1))
    each = [torch.autograd.grad(own, list(network.parameters()), retain_graph=True) for own in value]
    rows = torch.stack([torch.cat([part.flatten() for part in parts]) for parts in each])
    assert_close(gram.float(), rows @ rows.T)


def stepped(**settings):
    """The change in the values of two nearby samples, whose TD errors are 1 and -1."""
    module = built("PreQNModule", BOX, BOX, hidden_sizes=[16], damping=1e-9, **settings)
    seen, zeros = torch.tensor([[0.5], [1.0]]), torch.zeros(2, 1)
    with torch.no_grad():
        before = module.critic(seen, zeros)
        steps = {"observation": seen, "next_observation": seen, "action": zeros, "discount": zeros[:, 0]}
        module.step_critic(
            TensorDict(steps | {"reward": before + torch.tensor([1, -1]), "weight": torch.ones(2)}, 2)
        )
        return module.critic(seen, zeros) - before


def test_preqn_moves_each_value_by_its_own_error_where_plain_td_does_not():
    assert_close(stepped(critic="linear"), torch.tensor([0.1, -0.1]))
    # The mean gradient is -0.25 on the observation's weight, and 0 on the bias.
    assert_close(stepped(critic="linear", preconditioned=False), torch.tensor([-0.0125, -0.025]))


def test_preqn_backtracks_until_the_change_lines_up():
    def cosine(**settings):
        torch.manual_seed(0)
        change = stepped(step_size=50, **settings)
        return (change[0] - change[1]) / change.norm() / math.sqrt(2)

    assert cosine(min_cosine=0) < 0.95 <= cosine()
