"""Constraints, options, macro-steps, the observer, state inference and RND."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pytorch_lightning import Callback
from torch.testing import assert_close

from rl_lightning import (
    RND,
    ConstrainedPPOModule,
    DQNModule,
    DurationDiscount,
    MacroSteps,
    StateInference,
    load,
)
from rl_lightning.callbacks import Snapshot
from rl_lightning.envs.tasks import Counter
from rl_lightning.envs.tasks.taxi import planned_taxi
from rl_lightning.modules.ppo.constrained import PIDController
from tests.helpers import (
    Batches,
    MemoryLogger,
    are_identical,
    built,
    collect,
    constant,
    fit,
    one_step,
    small_data,
    small_ppo,
    tensors,
    values,
)
from tests.test_contract import Subject, Watch

BOX, TWO = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)
ACTED = {"action": 0, "previous_action": 0, "previous_reward": 0.0, "action_mask": [True, True]}
HALF = math.log(0.5)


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


def test_the_controller_floors_its_integral_and_its_output_and_resists_only_a_rise():
    controller, outputs = PIDController([1, 0.5, 2]), []
    for error in (2, 3, 1, -10, 1):
        controller.update(error)
        outputs.append(controller.output.item())
    assert outputs == [2 + 1, 3 + 2.5 + 2, 1 + 3, 0, 1 + 0.5 + 22]


def test_the_constrained_loss_weighs_cost_by_the_multiplier():
    module = built("ConstrainedPPOModule", BOX, TWO, normalize_advantage=False)
    constant(module.policy.mlp, 0), constant(module.cost_critic, 1)
    module.controller.output.fill_(3)
    batch = one_step(
        **ACTED, log_prob=HALF, advantage=2.0, value_target=0.0, cost_advantage=4.0, cost_target=5.0
    )
    terms = values(module.minibatch_losses(batch))
    assert (terms["policy"], terms["cost_value"]) == ((-2 + 3 * 4) / 4, 0.5 * 16)


class SixValues(Counter):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward, np.float32(self._step), *rest


@pytest.mark.parametrize("settings", [{}, {"sampler": "batched", "num_workers": 1}, {"wait_reset": True}])
def test_costs_of_six_value_steps_are_summed_across_rollouts_and_logged(settings):
    module, logger = (
        small_ppo(ConstrainedPPOModule, cost_limit=5, pid_gains=[0.1, 0, 0], recurrent=4),
        MemoryLogger(),
    )
    fit(module, small_data(SixValues, rollout_steps=3, **settings), logger=logger)
    assert (logger.series("train/cost").popitem()[1], module.step_metrics["train/multiplier"]) == (15, 1)


def test_cost_advantages():
    batch = targets(small_ppo(ConstrainedPPOModule, gamma=0.5, gae_lambda=1), small_data(SixValues))
    assert batch["cost_target"][2:5, 0].tolist() == [3 + 2 + 1.25, 4 + 2.5, 5]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (ConstrainedPPOModule, r"needs info\['cost'\].* third of six values"),
        (lambda: small_ppo(addons=[StateInference(classes=3)]), r"needs info\['label'\].* from 0 to 2"),
        (lambda: small_ppo(addons=[DurationDiscount()]), r"needs info\['duration'\].* MacroSteps"),
        (lambda: DQNModule(addons=[StateInference()]), "works with PPOModule"),
        (lambda: DQNModule(addons=[DurationDiscount()]), "Set n_step=1"),
    ],
)
def test_what_is_lacking_is_refused_at_setup(make, problem):
    with pytest.raises(ValueError, match=problem):
        fit(make(), small_data(), limit_train_batches=0)


def option_critic():
    """Q is (1, 5), the choice (3/4, 1/4) and so V is 2, and the options end with the chances 1/2 and 1/4."""
    module = built("OptionCriticModule", BOX, TWO, n_options=2, deliberation_cost=0.5, ent_coef=0)
    constant(module.critic, [1, 5]), constant(module.policy.manager, [math.log(3), 0, 0, -math.log(3)])
    return module


def test_an_option_is_worth_what_follows_it_less_the_cost_of_a_switch():
    batch = one_step(**ACTED, reward=0.0, option=0, has_ended=False).expand(4, 1).clone()
    batch["option"][1:3], batch["has_ended"][1], batch["truncated"][2] = 1, True, True
    with torch.no_grad():
        value, next_value = option_critic().values(batch)
    assert value.flatten().tolist() == [1, 5, 5, 1]
    assert next_value.flatten().tolist() == pytest.approx(
        [4.5, 5, 0.75 * 5 + 0.25 * 1.5, 0.5 * 1 + 0.5 * 1.5]
    )


def test_an_option_learns_to_end_where_another_is_better_by_more_than_the_cost():
    batch = one_step(**ACTED, log_prob=HALF, advantage=0.0, value_target=3.0, option=1, previous_option=0)
    terms = values(option_critic().minibatch_losses(batch))
    assert [terms[name] for name in ("ending", "choice", "value")] == pytest.approx(
        [0.5 * (1 - 5 + 0.5), -2, 2]
    )


def test_an_option_lasts_until_it_ends():
    batch = collect("CartPole-v1", Subject("OptionCriticModule").module(recurrent=4), total_steps=256)
    assert torch.equal(batch["previous_option"][1:], batch["option"][:-1])
    kept = batch[~batch["has_ended"] & ~batch["first"]]
    assert torch.equal(kept["option"], kept["previous_option"]) and 0.3 < len(kept) / 256 < 0.7


def in_threes():
    return MacroSteps(Counter(length=7, time_limit=True), lambda env, observation, subgoal: [0] * 3, TWO)


def test_a_macro_step_sums_rewards_and_is_discounted_by_its_duration(notices):
    batch = targets(small_ppo(gamma=0.5, gae_lambda=0, addons=[DurationDiscount()]), small_data(in_threes))
    assert batch["value_target"][:3, 0].tolist() == [3.125, 3.125, 1.5] and not notices
    module = DQNModule(gamma=0.5, n_step=1, addons=[DurationDiscount()])
    module.losses = lambda batch, features: (
        seen.append(batch.clone()) or DQNModule.losses(module, batch, features)
    )
    seen = []
    fit(module, small_data(in_threes, warmup_steps=8))
    assert_close(seen[0]["discount"], 0.5 ** seen[0]["reward"])
    fit(small_ppo(), small_data(in_threes))
    assert "DurationDiscount" in notices[-1]


def test_the_taxi_takes_a_shortest_way_and_an_empty_plan_is_refused():
    env = planned_taxi()
    env.reset(seed=0)
    env._observation = env.unwrapped.s = env.unwrapped.encode(0, 0, 1, 2)
    observation, reward, *_, info = env.step(([1], np.array([0.4, 3.2])))
    assert (tuple(env.unwrapped.decode(observation)), reward, info["duration"]) == ((0, 4, 4, 2), -9, 9)
    assert "action_mask" not in info and env.step(([0], np.array([0, 4])))[0] == observation
    idle = MacroSteps(Counter(), lambda *_: [], TWO)
    idle.reset()
    with pytest.raises(ValueError, match="planner gave no action"):
        idle.step(0)


def test_the_observer_pays_for_what_it_reads_and_sees_only_the_last_view():
    module = Subject("PlayerObserverModule").module(
        read_cost=[1, 2, 4], gamma=0, recurrent=4, learning_rate=0
    )
    seen, optimize = [], module.optimize
    module.optimize = lambda update, batch: seen.append(batch) or optimize(update, batch)
    fit(module, small_data(Counter, env_kwargs={"label": 9}), raw := Batches())
    (player, observer), reads = seen[:2], raw.batches[0]["reads"]
    assert_close(player["observation"], torch.cat([raw.batches[0]["observation"] * reads, reads], -1))
    assert_close(observer["observation"][1:5], player["observation"][:4])
    assert not observer["observation"][observer["first"]].any()
    assert_close(player["value_target"], torch.ones(16, 2))
    assert_close(observer["value_target"], 1 - reads.float() @ torch.tensor([1.0, 2, 4]))
    assert max(module.step_metrics[f"loss/{who}approx_kl"] for who in ("", "observer_")) < 1e-6


@pytest.mark.parametrize("coef", [0, 1])
def test_only_labels_train_the_classifier_whose_belief_the_policy_reads(coef):
    module, watch = (
        small_ppo(addons=[StateInference(classes=3, recurrent=4, coef=coef)], recurrent=4),
        Watch(),
    )
    fit(module, small_data("rl_lightning/Opponent-v0"), watch, Snapshot(dirpath="run"))
    key = "policy.informants.0.mlp.2.bias"
    assert torch.equal(tensors(module)[key], watch.start[key]) == (not coef)
    assert module.policy.feature_size == 4 + 3 and are_identical(load("run/last.ckpt"), module)
    constant(module.policy.informants[0].mlp, [0, 0, math.log(2)])
    batch = one_step(observation=0, previous_action=0, previous_reward=0.0).set(
        ("info", "label"), torch.tensor([[2.0]])
    )
    batch["state"] = {name: part[None] for name, part in module.policy.initial_state(1).items()}
    assert values(module.addons[0].losses(batch, None))["label_inference"] == pytest.approx(-coef * HALF)
    with pytest.raises(ValueError, match=r"info\['label'\]=2, which must be .* from 0 to 1"):
        fit(small_ppo(addons=[StateInference()]), small_data("rl_lightning/Opponent-v0", num_envs=16))


def test_rnds_return_runs_through_the_ends_of_episodes():
    addon = RND(coef=2, gamma=0.5, warmup_steps=0)
    addon.novelty = lambda observation, leading: torch.ones(leading)
    data = small_data(Counter, env_kwargs={"length": 1}, num_envs=1, rollout_steps=2, total_steps=2)
    batch = targets(small_ppo(addons=[addon], gae_lambda=1), data)
    # The bonus's running returns are 1 and 1.5, whose spread is 0.25. The env's own advantage is 0.
    assert_close(batch["bonus_target"].flatten(), torch.tensor([4 + 2 + 0.25, 4 + 0.5]))
    assert_close(batch["advantage"], 2 * (batch["bonus_target"] - 1))


def test_rnd_whitens_before_anything_learns_and_never_moves_its_target():
    module, watch = small_ppo(addons=[RND(warmup_steps=64)]), Watch()
    fit(module, small_data("rl_lightning/Dot-v0", total_steps=96), watch)
    assert module.updates == 4 and module.addons[0].whitener.moments[0].count == 96
    for key, after in tensors(module).items():
        if ".target." in key or ".predictor." in key:
            assert torch.equal(after, watch.start[key]) == (".target." in key)


def test_with_replay_the_bonus_is_that_of_the_moment():
    addon = built("DQNModule", BOX, TWO, addons=[RND(coef=2, latent_size=2)]).addons[0]
    constant(addon.target, [0, 0]), constant(addon.predictor, [1, 3])
    addon.scaler.moments.update(torch.tensor([-2.0, 2.0]), lambda sums: sums)
    assert addon.transform_minibatch(one_step(reward=1.0))["reward"].item() == 1 + 2 * 5 / 2
    assert values(addon.losses(one_step(), None)) == {"rnd": 5}
    fit(module := Subject("R2D1Module").module(addons=[RND()]), Subject("R2D1Module").data())
    assert module.step_metrics["loss/rnd"] > 0
