"""The loops apply normalisers, addons, schedules and targets for an algorithm that knows nothing of them."""

import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rl_lightning import RND, Addon, DurationDiscount, Policy, load, nn
from rl_lightning.callbacks import Snapshot
from rl_lightning.envs.tasks import Counter
from tests.support.envs import in_threes
from tests.support.helpers import Watch, fit, small_data, small_ppo
from tests.support.outside import Plain, QLearning


def counted(**settings):
    return small_data(Counter, env_kwargs={"label": 7}, **{"rollout_steps": 4, "total_steps": 8} | settings)


def test_observations_and_rewards_are_normalised():
    module = fit(Plain(normalize_observations=True, normalize_rewards=True, gamma=0.5), counted())
    # Each env has seen steps 0 to 3, whose discounted returns are these.
    deviation = np.std([1, 1.5, 1.75, 1.875])
    assert_close(module.seen["reward"], torch.full((4, 2), 1 / deviation), atol=1e-3, rtol=0)
    assert module.seen["env_reward"].unique().tolist() == [1]
    features = module.policy.encoder(torch.tensor([[7.0, 0, 3]]))
    assert features[0].tolist() == pytest.approx([0, 0, 1.5 / np.std([0, 1, 2, 3])], abs=1e-3)


class Bonus(Addon):
    def build(self, spec, feature_size):
        self.head = torch.nn.Linear(feature_size, 1)

    def transform_collection(self, batch):
        batch["reward"] += 2
        return batch

    def transform_minibatch(self, batch):
        return batch.set("reward", 10 * batch["reward"])

    def losses(self, batch, features):
        return {"guess": self.head(features).square().mean(), "reward": batch["reward"].mean()}


def test_addons_are_built_applied_and_trained():
    module = fit(Plain(addons=[Bonus()]), counted(), watch := Watch())
    assert module.step_metrics["loss/reward"] == 30 and module.seen["env_reward"].max() == 1
    assert not module.addons[0].head.bias.equal(watch.start["addons.0.head.bias"])


def test_rnd_warms_up_and_then_adds_its_bonus_to_the_reward():
    module = fit(Plain(addons=[RND(warmup_steps=8, coef=2)]), counted(total_steps=16))
    assert module.updates == 1
    assert module.seen["reward"].mean().item() == pytest.approx(1 + 2 * module.step_metrics["train/bonus"])


def test_a_policy_with_memory_bootstraps_from_the_reward_that_it_acted_on():
    def values(**settings):
        module, seen = small_ppo(recurrent=4, reads_reward=True, **settings), []
        usual = module.values
        module.values = lambda batch: seen.append(usual(batch)) or seen[-1]
        fit(module, counted())
        return seen[0]

    assert_close(values(normalize_rewards=True), values())


class Blind(Policy):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def act(self, step, state, explore):
        return torch.zeros_like(step.first, dtype=torch.int64), state, {}


class WithoutEncoder(Plain):
    def build_networks(self, spec):
        self.policy = Blind()


class WithOwnOptimizer(Plain):
    def configure_optimizers(self):
        return torch.optim.SGD(self.policy.parameters())


class WithoutTau(QLearning):
    tau = property(lambda self: None)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: WithoutEncoder(normalize_observations=True), "would ignore normalize_observations"),
        (lambda: WithoutEncoder(encoder=nn.DefaultEncoder), "would ignore encoder"),
        (lambda: WithoutEncoder(addons=[Bonus()]), "has no encoder.*make_encoder"),
        (lambda: WithOwnOptimizer(addons=[Bonus()]), "No optimiser .* its Bonus"),
        (lambda: Plain(addons=[DurationDiscount()]), "DurationDiscount would do nothing"),
        (WithoutTau, "must declare tau"),
    ],
)
def test_what_would_be_ignored_is_refused(make, problem):
    with pytest.raises(ValueError, match=problem):
        fit(make(), small_data(in_threes))


def test_targets_follow_by_tau():
    class Shifted(QLearning):
        def make_updates(self):
            super().make_updates()
            self.target.head.per_action[-1].bias.data += 1

    module = fit(Shifted(learning_rate=0, tau=0.5), counted(total_steps=24, warmup_steps=16, replay_ratio=2))
    gap = module.target.head.per_action[-1].bias - module.policy.head.per_action[-1].bias
    assert module.updates == 2 and gap.tolist() == pytest.approx([0.25, 0.25])


def test_an_outside_checkpoint_from_before_addons_were_built_opens():
    module = fit(Plain(addons=[Bonus()]), counted(), Snapshot(dirpath="run"))
    checkpoint = torch.load("run/last.ckpt")
    state = {name: each for name, each in checkpoint["state_dict"].items() if not name.startswith("addons.")}
    torch.save(checkpoint | {"state_dict": copy.deepcopy(state)}, "new.ckpt")
    state["_extra_state"]["version"] = 1
    torch.save(checkpoint | {"state_dict": state}, "old.ckpt")
    assert_close(load("old.ckpt").policy.state_dict(), module.policy.state_dict())
    with pytest.raises(ValueError, match=r"addons\.0\.head"):
        load("new.ckpt")
