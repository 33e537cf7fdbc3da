import math

import pytest
import torch
from tensordict import TensorDict

from rl_lightning import DreamerModule
from tests.support.helpers import fit
from tests.support.losses import LN2, NUMBER, column, floats, replace, with_two_actions
from tests.support.modules import Subject


def test_dreamers_actor_and_critic():
    module = with_two_actions(DreamerModule(horizon=2, gamma=0.5, gae_lambda=0.75, ent_coef=0.1))
    features = column(2.0, 12.0, 8.0).unsqueeze(-1)  # Each is its own value, and four times its reward.
    replace(
        module,
        imagine=lambda *_: [features, column(1.0, 0.5), column(-1.0, -3.0), column(0.5, 1.0)],
        code=NUMBER,
        critic=lambda features: features,
        target_critic=lambda features: features + 1,
        reward_head=lambda features: features / 4,
        return_spread=lambda *_: torch.tensor(2.0),
    )
    starts = {"state": {}, "action_mask": torch.ones(1, 1, 2), "valid": column(True)}
    # The returns are 6 and 4, the scaled advantages 2 and -4, and the weights 1/2 and 1/4.
    assert floats(module.behaviour_losses(TensorDict(starts, [1, 1]))) == pytest.approx(
        {
            "actor": -((-2 + 0.05) / 2 + (12 + 0.1) / 4),
            "critic": (16 + 1) / 2 + (64 + 1) / 4,
            "train/entropy": 0.5,
            "train/value": 2,
        }
    )


def test_dreamers_model_learns_an_episodes_last_observation_and_nothing_after_it():
    module = with_two_actions(DreamerModule(free_nats=0.1, dynamics_coef=0.5, representation_coef=0.25))
    features = column(1.0, 3.0, 100.0).unsqueeze(-1)
    prior = torch.tensor([[0.5, 0.5], [0.2, 0.8], [0.01, 0.99]]).view(3, 1, 1, 2).requires_grad_()
    posterior = torch.full((3, 1, 1, 2), 0.5, requires_grad=True)
    replace(module.policy.model, prior=lambda _: prior)
    replace(module.decoder, _outputs=lambda features: [features[:, 0]])
    replace(
        module,
        code=NUMBER,
        reward_head=lambda features: features,
        rules_head=lambda features: torch.cat([features.log(), 0 * features, 0 * features], -1),
    )
    batch = {
        "observation": column(0.0, math.e - 1, 5.0).unsqueeze(-1),  # After symlog, 0 and 1.
        "reward": column(5.0, 0.0, 0.0),
        "terminated": column(True, False, False),
        "valid": column(True, False, False),
        "action_mask": torch.ones(3, 1, 2, dtype=bool),
        "weight": column(1.0, 1.0, 1.0),
        "posterior": posterior,
        "state": {"memory": features},
    }
    terms = module.model_losses(TensorDict(batch, [3, 1]), features)
    kl = math.log(1.25)
    assert floats(terms) == pytest.approx(
        {
            "observation": (1 + 4) / 2,
            "reward": 4,
            "continuation": 2 * LN2,
            "dynamics": 0.5 * (0.1 + kl) / 2,
            "representation": 0.25 * (0.1 + kl) / 2,
            "action_mask": 2 * LN2,
            "train/kl": kl / 2,
            "priority": (5 + kl) / 2,
        }
    )
    for name, moved in (("dynamics", [True, False]), ("representation", [False, True])):
        gradients = torch.autograd.grad(terms[name], [prior, posterior], allow_unused=True)
        assert [gradient is not None for gradient in gradients] == moved


def test_dreamers_behaviour_does_not_train_its_model():
    class Apart(DreamerModule):
        def model_losses(self, batch, features):
            return {"priority": batch["weight"][0]}

    subject = Subject("DreamerModule")
    still, moved = (fit(Apart(**subject.settings, learning_rate=rate), subject.data()) for rate in (0, 0.01))
    changed = {
        name.removeprefix("policy.").partition(".")[0]
        for (name, before), after in zip(still.named_parameters(), moved.parameters(), strict=True)
        if not torch.equal(before, after)
    }
    assert changed == {"mlp", "critic", "target_critic"}
