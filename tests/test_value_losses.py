"""The off-policy losses and their maths, against values worked by hand."""

import math

import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn, tensor
from torch.testing import assert_close

from rl_lightning import CategoricalDQNModule, DDPGModule, DQNModule, R2D1Module, SACModule, TD3Module
from rl_lightning.core.specs import Spec
from rl_lightning.nn.critics import QHead
from rl_lightning.nn.encoders import ConvEncoder
from rl_lightning.nn.functional.distributions import squashed_gaussian
from rl_lightning.nn.functional.losses import huber
from rl_lightning.nn.functional.returns import n_step_returns
from rl_lightning.nn.functional.values import project, rescale, unrescale
from rl_lightning.nn.layers import target_copy
from rl_lightning.training.updates.targets import TargetUpdate


def built(module_class, action_space, **settings):
    """With linear networks on one observed number."""
    module = module_class(hidden_sizes=[], **settings)
    module.build(Spec(spaces.Box(-9, 9, (1,)), action_space))
    return module


def set_linear(layers, weight, bias):
    layers[-1].weight.data[:], layers[-1].bias.data[:] = tensor(weight), tensor(bias)


def transitions(**fields):
    """One row. Every observation is 1, and every next one is 2."""
    count = len(fields["reward"])
    usual = {"observation": [[1.0]] * count, "next_observation": [[2.0]] * count, "weight": [1.0] * count}
    return TensorDict({key: tensor([values]) for key, values in (usual | fields).items()}, [1, count])


def floats(terms):
    return {name: term.flatten().tolist() if term.dim() else term.item() for name, term in terms.items()}


def test_huber_and_its_gradient():
    error = tensor([-3.0, 0.5, 2.0], requires_grad=True)
    huber(error).sum().backward()
    assert huber(error).tolist() == [2.5, 0.125, 1.5] and error.grad.tolist() == [-1, 0.5, 1]


def test_a_projection_splits_each_return_between_its_neighbours():
    returns = tensor([[-5.0, 0.25, 1.0], [0.0, -0.5, 7.0]])
    projected = project(returns, tensor([[0.1, 0.4, 0.5]]).expand(2, 3), -1, 1)
    assert_close(projected, tensor([[0.1, 0.3, 0.6], [0.2, 0.3, 0.5]]))


def test_rescaling_and_its_inverse():
    assert_close(rescale(tensor([-8.0, 0.0, 3.0])), tensor([-2.008, 0.0, 1.003]))
    values = tensor([-1e5, -2.0, -1e-2, 0.0, 0.3, 40.0, 1e6])
    assert_close(unrescale(rescale(values)), values, rtol=1e-5, atol=1e-6)


def test_n_step_returns_bootstrap_at_a_time_limit_and_not_at_an_end():
    # Three columns: one goes on, one has a time limit after two steps, and one ends there.
    valid = tensor([[1, 1, 1], [1, 1, 1], [1, 0, 0], [1, 0, 0]]).bool()
    terminated = tensor([[0, 0, 0], [0, 0, 1], [0, 0, 0], [0, 0, 0]]).bool()
    value = tensor([5.0, 5, 20, 10])[:, None].expand(4, 3)
    returns = n_step_returns(valid.float(), value, terminated, valid, gamma=0.9, n_step=2)
    assert_close(returns, tensor([[18.1, 18.1, 1.9], [10.0, 19.0, 1.0]]))


def test_a_squashed_gaussian_and_its_extremes():
    action, log_prob = squashed_gaussian(tensor([0.25]), tensor([0.5]).log(), tensor([0.5]))
    assert action.item() == pytest.approx(math.tanh(0.5))
    density = math.exp(-0.125) / (0.5 * math.sqrt(2 * math.pi)) / (1 - math.tanh(0.5) ** 2)
    assert log_prob.item() == pytest.approx(math.log(density))
    mean = tensor([[50.0], [-50.0]], requires_grad=True)
    _, log_prob = squashed_gaussian(mean, torch.zeros(1), torch.zeros(1))
    log_prob.sum().backward()
    assert log_prob.tolist() == pytest.approx([100 - math.log(4) - 0.918939] * 2)
    assert mean.grad.tolist() == [[2], [-2]]


def test_dueling_adds_centred_advantages_to_the_states_value():
    head = QHead(1, [], options=2, dueling=True)
    set_linear(head.per_action, [[1.0], [3.0]], [0.0, 0.0])
    set_linear(head.per_state, [[0.0]], [10.0])
    assert head.values(tensor([[2.0]])).tolist() == [[8, 12]]


@pytest.mark.parametrize(("double", "future"), [(False, 20), (True, 6)])
def test_dqn(double, future):
    module = built(DQNModule, spaces.Discrete(3), double=double)
    set_linear(module.policy.head.per_action, [[0.5], [2.0], [9.0]], [0.0] * 3)
    set_linear(module.target.head.per_action, [[10.0], [3.0], [99.0]], [0.0] * 3)
    batch = transitions(
        action=[1, 0],
        reward=[1.0, 1.0],
        discount=[0.9, 0.0],
        weight=[0.5, 1.0],
        next_action_mask=[[True, True, False]] * 2,
    )
    terms = floats(module.losses(batch, module.encode(batch)))
    error = 1 + 0.9 * future - 2
    assert terms["priority"] == pytest.approx([error, 0.5])
    assert terms["value"] == pytest.approx((0.5 * (error - 0.5) + 0.125) / 2)


def test_categorical_dqn():
    module = built(CategoricalDQNModule, spaces.Discrete(2), n_atoms=3, v_min=-1, v_max=1)
    set_linear(module.policy.head.per_action, [[0.0]] * 6, [*map(math.log, [0.2, 0.3, 0.5]), 0, 0, 0])
    set_linear(module.target.head.per_action, [[0.0]] * 6, [0, 0, 0, -99, math.log(0.6), math.log(0.4)])
    batch = transitions(
        action=[0], reward=[-0.5], discount=[0.5], weight=[2.0], next_action_mask=[[True, True]]
    )
    # The second action is the better. Its returns 0 and 1 become -0.5 and 0, so the target is (0.3, 0.7, 0).
    terms = floats(module.losses(batch, module.encode(batch)))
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
    module = built(R2D1Module, spaces.Discrete(2), recurrent=False, dueling=False, **shape)
    set_linear(module.policy.head.per_action, [[1.0], [0.5]], [0.0, 0.0])
    # The trained network picks action 0, whose rescaled values are those of 3 at 2 and of 8 at 3.
    set_linear(module.target.head.per_action, [[1.005], [9.0]], [-1.007, 0.0])
    errors = [abs(value - (math.sqrt(1 + total) - 1 + total / 1000)) for value, total in [(0.5, 2.5), (2, 5)]]
    priority = 0.9 * max(errors) + 0.1 * sum(errors) / 2
    batch = sequence()
    terms = floats(module.losses(batch, module.encode(batch)))
    assert terms["value"] == pytest.approx(0.5 * 0.5 * (errors[0] ** 2 + errors[1] ** 2) / 2, rel=1e-4)
    assert terms["priority"] == pytest.approx([priority], rel=1e-4)
    batch["value"], batch["best_value"] = tensor([[9, 0.5, 2, 9, 9], [9, 9, 1.003, 2.008, 9]])[..., None]
    arrays = {(key,): field.numpy() for key, field in batch.items()}
    assert module.first_priorities(arrays).tolist() == pytest.approx([priority], rel=1e-4)


def test_a_burn_in_shapes_the_memory_but_gets_no_gradient():
    module = built(R2D1Module, spaces.Discrete(2), recurrent=4, burn_in=1, sequence_length=3, n_step=1)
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


def with_known_critics(module):
    """Q = o + a and 3o, and for the targets 10o + 4a and 15o."""
    for critics, weights in [
        (module.critics, [[1.0, 1], [3.0, 0]]),
        (module.target_critics, [[10.0, 4], [15.0, 0]]),
    ]:
        for mlp, weight in zip(critics.mlps, weights, strict=False):
            set_linear(mlp, [weight], [0.0])
    batch = transitions(action=[[0.5]], reward=[1.0], discount=[0.9], weight=[0.5])
    features = batch["observation"]
    return floats(module.critic_losses(batch, features)), floats(module.actor_losses(batch, features))


@pytest.mark.parametrize(
    ("module_class", "next_action", "values"), [(DDPGModule, 0.25, [1.5]), (TD3Module, 0.75, [1.5, 3])]
)
def test_ddpg_and_td3(module_class, next_action, values, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.full_like(like, 4))  # 0.8, clipped to 0.5.
    module = built(module_class, spaces.Box(-2, 2))
    set_linear(module.policy.mlp, [[0.0]], [math.atanh(-0.5)])
    set_linear(module.target_policy.mlp, [[0.0]], [math.atanh(0.25)])
    critic, actor = with_known_critics(module)
    errors = [1 + 0.9 * (20 + 4 * next_action) - value for value in values]
    assert critic["critic"] == pytest.approx(0.5 * sum(error**2 for error in errors))
    assert critic["priority"] == pytest.approx([sum(errors) / len(errors)])
    assert actor == pytest.approx({"actor": -0.5})


@pytest.mark.parametrize("ent_coef", [0.2, "auto_0.2"])
def test_sac(ent_coef, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    module = built(SACModule, spaces.Box(-2, 2), ent_coef=ent_coef, reward_scale=5)
    set_linear(module.policy.mlp, [[0.0], [0.0]], [math.atanh(0.5), 0.0])
    critic, actor = with_known_critics(module)
    log_prob = -0.5 * math.log(2 * math.pi) - math.log(0.75)
    target = 5 + 0.9 * (22 - 0.2 * log_prob)
    assert critic["critic"] == pytest.approx(0.5 * 0.5 * ((target - 1.5) ** 2 + (target - 3) ** 2))
    assert actor["actor"] == pytest.approx(0.2 * log_prob - 1.5)
    assert actor.get("temperature") == (
        None if ent_coef == 0.2 else pytest.approx(math.log(0.2) * (1 - log_prob))
    )


def test_a_soft_target_update_taken_twice_at_once():
    source = nn.Linear(1, 1)
    target = target_copy(source)
    source.bias.data[:], target.bias.data[:] = 100, 0
    TargetUpdate({target: source}, tau=0.1, compiled=False)(times=2)
    assert target.bias.item() == pytest.approx(19)


@pytest.mark.parametrize("shape", [(10, 10, 4), (3, 9, 24), (3, 64, 64), (1, 41, 39)])
def test_the_default_cnn_sees_every_pixel(shape):
    images = torch.rand(8, *shape, requires_grad=True)
    ConvEncoder(shape)(images).sum().backward()
    assert images.grad.abs().sum(0).min() > 0
