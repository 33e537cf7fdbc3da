import math

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from rl_lightning import PreQNModule
from rl_lightning.testing import check_module
from tests.support.helpers import NormEncoder, Watch, fit
from tests.support.losses import BOX, built, constant, one_step
from tests.support.modules import Subject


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


@pytest.mark.parametrize(("target_network", "future"), [(False, 2), (True, 4 * 0.5 + 3)])
def test_the_target_comes_from_the_slow_actor_and_critic_if_there_are_any(target_network, future):
    module = built("PreQNModule", BOX, BOX, target_network=target_network)
    constant(module.critic, 2), constant(module.policy, 0)
    if target_network:
        constant(module.target_critic, 3), constant(module.target_policy, math.atanh(0.5))
        module.target_critic.layers[0].weight[0, 1] = 4
    assert module.td_target(one_step(reward=1, discount=0.5)).item() == pytest.approx(1 + 0.5 * future)


@pytest.mark.parametrize("tau", [0, 1])
def test_the_slow_networks_follow_by_tau(tau):
    subject, watch = Subject("PreQNModule"), Watch()
    module = fit(subject.module(target_network=True, tau=tau), subject.data(total_steps=32), watch)
    for part in ("critic", "policy"):
        for name, fast in module.get_submodule(part).named_parameters():
            assert not fast.equal(start := watch.start[f"{part}.{name}"])
            assert module.get_parameter(f"target_{part}.{name}").equal(fast if tau else start)


def test_with_a_target_network_it_keeps_the_rules_for_any_module():
    settings = {"hidden_sizes": [8], "batch_size": 8, "damping": 0.1, "target_network": True}
    check_module(PreQNModule, data={"total_steps": 48}, **settings)
