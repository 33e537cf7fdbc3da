import math
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback

from rl_lightning import BEARModule, SamplerDataModule, export, load
from rl_lightning.callbacks import Snapshot
from rl_lightning.experiments.exporting import checking
from rl_lightning.experiments.exporting.graph import Standalone
from tests.support.helpers import fit, trainer
from tests.support.losses import BOX, built, constant, one_step, values
from tests.support.modules import Subject

SUBJECT = Subject("BEARModule")


def linear_in_the_action(critics, *lines):
    for mlp, (slope, offset) in zip(critics.mlps, lines, strict=True):
        constant(mlp, offset)
        mlp[0].weight.data[0, 1] = slope


def test_a_target_is_the_best_of_pessimistic_values():
    module = built("BEARModule", BOX, BOX, target_samples=2)
    module._draws = lambda *_: torch.tensor([0.0, 0.5]).atanh().view(-1, 1, 1)
    linear_in_the_action(module.target_critics, (4, 0), (-2, 7))
    linear_in_the_action(module.critics, (0, 1), (0, 2))
    batch = one_step(reward=1, discount=0.5)
    # The two actions have the values (0, 7) and (2, 6), so the target is 1 + 0.5 * 3.
    assert values(module.critic_losses(batch, batch["observation"]))["critic"] == pytest.approx(2.5)


@pytest.mark.parametrize("value_weight", [0, 1])
def test_the_discrepancy_is_taken_before_the_tanh_and_raises_the_multiplier_beyond_the_limit(value_weight):
    module = built("BEARModule", BOX, BOX, mmd_limit=0.1, kernel_width=0.5)
    # Actor and data are sure of 21 and of 20, which are the same action once squashed.
    constant(module.policy, [21, -20]), constant(module.behaviour.decoder, 20)
    linear_in_the_action(module.critics, (3, 1), (0, 9))
    module.log_multiplier.data.fill_(math.log(2))
    module.value_weight.fill_(value_weight)
    terms, discrepancy = module.actor_losses(one_step(), torch.zeros(1, 1, 1)), math.sqrt(2 - 2 / math.e)
    assert values(terms)["actor"] == pytest.approx(2 * discrepancy - 4 * value_weight, abs=1e-5)
    (terms["actor"] + terms["multiplier"]).backward()
    assert module.policy.mlp[0].bias.grad[0].item() == pytest.approx(2 / math.e / discrepancy, abs=1e-4)
    assert module.log_multiplier.grad.item() == pytest.approx(2 * (0.1 - discrepancy), abs=1e-5)


class ActorsMoves(Callback):
    def on_train_start(self, trainer, module):
        self.moved_at, learn = [], module.learn

        def watched(batch):
            before = module.policy.mlp[-1].bias.clone()
            learn(batch)
            self.moved_at += [module.updates] * (not module.policy.mlp[-1].bias.equal(before))

        module.learn = watched


@pytest.mark.parametrize("compiled", [False, True])
def test_the_critics_move_the_actor_only_after_the_warm_start_which_a_resume_does_not_repeat(compiled):
    def module():
        return SUBJECT.module(multiplier=0, warm_start_updates=6, compiled=compiled)

    first = fit(module(), SUBJECT.data(total_steps=48), moves := ActorsMoves(), Snapshot(dirpath="run"))
    assert moves.moved_at == [*range(6, first.updates)] != []
    trainer(moves).fit(module(), SUBJECT.data(total_steps=96), ckpt_path="run/last.ckpt")
    assert moves.moved_at[0] == first.updates


def test_a_run_that_ends_within_the_warm_start_is_warned(notices):
    fit(SUBJECT.module(), SUBJECT.data(total_steps=24))
    assert not any("warm_start_updates" in each for each in notices)
    fit(SUBJECT.module(warm_start_updates=24), SUBJECT.data(total_steps=24))
    assert any("lower warm_start_updates" in each for each in notices)


def test_it_plays_the_first_critics_favourite_of_fixed_draws_and_explores_as_its_actor():
    module, seen = built("BEARModule", BOX, BOX, action_samples=3), np.zeros((2, 1), "f")
    constant(module.policy, [0.5, 0])
    linear_in_the_action(module.critics, (-1, 0), (2, -5))
    best = math.tanh(0.5 - 0.67449)  # The three draws are a normal's quartiles.
    assert module.predict(seen)[0] == pytest.approx(np.full((2, 1), best), abs=1e-5)
    assert module.predict_values(seen) == pytest.approx([2 * best - 5] * 2, abs=1e-4)
    drawn = np.arctanh(module.predict(np.zeros((4000, 1), "f"), deterministic=False)[0].clip(-0.9999, 0.9999))
    assert (drawn.mean(), drawn.std()) == pytest.approx((0.5, 1), abs=0.1)
    module.action_samples = 1
    assert module.predict(seen[0])[0] == pytest.approx([math.tanh(0.5)])


@pytest.mark.parametrize("suffix", ["onnx", "pt2"])
def test_an_export_picks_as_the_module_does(suffix):
    export(fit(SUBJECT.module(normalize_observations=True), SUBJECT.data(total_steps=24)), f"policy.{suffix}")


def test_an_export_may_break_a_rare_tie_the_other_way_but_only_if_it_picks():
    def check(wrong_rows):
        def run(inputs):
            actions, rows = module.predict(*inputs.values())[0], next(wrong_rows, 0)
            actions[:rows] += 0.1
            return [actions]

        checking.check(module, Standalone(module.playing_policy(), module.spec, False, None), run)

    module = built("BEARModule", BOX, BOX)
    check(iter([1]))
    with pytest.raises(RuntimeError, match="chose another action in 3 of"):
        check(iter([1, 1, 1]))
    module.action_samples = 1
    with pytest.raises(RuntimeError, match="is off by"):
        check(iter([1]))


def test_a_checkpoint_from_before_the_choice_resumes_in_a_new_module_without_it():
    path = Path(__file__).parents[1] / "promises/v3/BEARModule.ckpt"
    module = BEARModule(hidden_sizes=[8], batch_size=8, normalize_observations=True)
    data = SamplerDataModule(num_envs=2, rollout_steps=4, total_steps=128, warmup_steps=16, replay_ratio=2)
    trainer().fit(module, data, ckpt_path=path)
    assert module.updates > load(path).updates
    assert module.playing_policy() is module.policy and module.value_weight == 1
