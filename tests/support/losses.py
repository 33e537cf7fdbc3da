"""For losses that are worked by hand: modules with known networks, and batches of a step or two."""

import math

import numpy as np
import torch
from gymnasium import spaces
from pytorch_lightning import Callback
from tensordict import TensorDict
from torch import nn, tensor

import rl_lightning
from rl_lightning.core.specs import Spec
from rl_lightning.nn.scalars import ScalarCode
from tests.support.helpers import fit

LN2 = math.log(2)
NUMBER = ScalarCode(1, 0, torch.clone, torch.clone)
BOX = spaces.Box(-1, 1, (1,))
TWO = spaces.Discrete(2)
ACTED = {"action": 0, "previous_action": 0, "previous_reward": 0.0, "action_mask": [True, True]}
HALF = math.log(0.5)
PICTURE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
WHITE = torch.full((1, 1, 8, 8, 3), 255, dtype=torch.uint8)


def built(name, observations, actions, **settings):
    """A module with its networks, each of one linear layer where it can be."""
    module = getattr(rl_lightning, name)(**{"hidden_sizes": []} | settings)
    module.build(Spec(observations, actions))
    return module


def constant(network, outputs):
    last = [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1]
    last.weight.data.zero_()
    last.bias.data[:] = torch.tensor(outputs)


def one_step(**fields):
    """A `[1, 1]` batch, by default of one number observed and one taken."""
    usual = {name: [0.0] for name in ("observation", "next_observation", "action")}
    usual |= {"weight": 1.0, "valid": True, "first": False, "terminated": False, "truncated": False}
    return TensorDict({name: torch.tensor([[value]]) for name, value in (usual | fields).items()}, [1, 1])


def values(terms):
    return {name: term.item() for name, term in terms.items() if name != "priority"}


def on_one_number(module_class, action_space, **settings):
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


def listed(terms):
    return {name: term.flatten().tolist() if term.dim() else term.item() for name, term in terms.items()}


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
    return listed(module.critic_losses(batch, features)), listed(module.actor_losses(batch, features))


def column(*values):
    return torch.tensor(values).unsqueeze(1)


def with_two_actions(module, observations=None):
    module.build(Spec(observations or spaces.Box(-9, 9, (1,)), spaces.Discrete(2)))
    return module


def replace(owner, **parts):
    """Put plain functions in the place of networks."""
    for name, part in parts.items():
        owner._modules.pop(name, None)
        setattr(owner, name, part)


def floats(terms):
    return {name: float(term.detach()) for name, term in terms.items()}


def targets(module, data, *callbacks):
    """The first rollout with its targets, when every critic says 1."""

    class Flat(Callback):
        def on_train_start(self, trainer, module):
            for name, part in module.named_modules():
                if name.endswith("critic"):
                    constant(part, 1)

    seen, optimize = [], module.optimize
    module.optimize = lambda update, batch: seen.append(batch) or optimize(update, batch)
    fit(module, data, Flat(), *callbacks)
    return seen[0]
