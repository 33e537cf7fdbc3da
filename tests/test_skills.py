"""DIAYN, SMM, task sets and PEARL."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rl_lightning import Addon, MultiTaskDataModule, SACModule, load
from rl_lightning.callbacks import Evaluation, Snapshot
from rl_lightning.core.contracts import TaskShape
from rl_lightning.data.replay.buffer import Replay
from tests.envs import Tasks
from tests.helpers import MemoryLogger, built, constant, fit, one_step, trainer, values
from tests.test_cli import cli
from tests.test_contract import Subject

BOX = spaces.Box(-1, 1, (1,))


class Collections(Addon):
    def __init__(self):
        super().__init__()
        self.seen = []

    def transform_collection(self, batch):
        self.seen.append(batch.clone())
        return batch


def test_diayns_reward_is_the_gain_in_log_probability():
    module = built("DIAYNModule", BOX, BOX, n_skills=2, skill_coef=2, reward_scale=0.5)
    constant(module.discriminator, [0, math.log(3)])
    batch = one_step(skill=1, reward=4.0, discount=0)
    assert module.rewards(batch).item() == pytest.approx(2 + 2 * math.log(1.5))
    assert values(module.critic_losses(batch, batch["observation"]))["discriminator"] == pytest.approx(
        -math.log(0.75)
    )


def test_smms_reward_takes_away_the_log_density_of_its_own_skill():
    module = built(
        "SMMModule", spaces.Box(0, 4, (2,)), BOX, n_skills=2, density="histogram", n_bins=2, state_dims=[1]
    )
    constant(module.discriminator, 0)
    states = module.state_vector(torch.tensor([[0, 1.0], [0, 3], [0, 4], [0, 3], [4, 1]]))
    module.density.fit(states, torch.eye(2)[[1, 1, 1, 1, 0]])
    batch = one_step(skill=1, reward=-3.0, next_observation=[0, 2.5])
    assert module.rewards(batch).item() == pytest.approx(-3 - math.log(0.99 * 1.5 + 0.01))


def test_the_vaes_density_is_its_lower_bound():
    density = built("SMMModule", BOX, BOX, n_skills=1, n_bins=4).density
    constant(density.encoder, 0), constant(density.decoder, 0.5)
    kl = 8 * (0.5 * (math.exp(-4) - 1) + 2)
    assert density(torch.tensor([[-0.5]]), torch.ones(1, 1)).item() == pytest.approx(-2 - kl)


def test_a_skill_lasts_an_episode_and_can_be_picked(capsys):
    subject = Subject("DIAYNModule")
    module = fit(subject.module(addons=[kept := Collections()]), subject.data(), Snapshot(dirpath="run"))
    batch = torch.cat(kept.seen)
    changes = batch["skill"][1:] != batch["skill"][:-1]
    assert changes.any() and batch["first"][1:][changes].all()
    actions = [module.predict([1, 0, 0], skill=skill)[0].item() for skill in (0, 1, 2, 3, None)]
    assert len(set(actions)) == 4 and actions[0] == actions[-1]
    for skill in (0, 1):
        cli(f"play run --skill {skill} --episodes 1 --import tests.test_skills")
    assert len(set(capsys.readouterr().out.splitlines())) == 2
    with pytest.raises(SystemExit, match="skill must be from 0 to 3"):
        cli("play run --skill 4")


def test_episodes_draw_from_smms_earlier_policies():
    subject = Subject("SMMModule")
    module = fit(subject.module(history=3, history_interval=8, normalize_observations=True), subject.data())
    actors = module.mixture.actors
    assert module.updates == 20 and module.mixture.filled == 3
    assert len({actor.mlp[0].bias[0].item() for actor in actors}) == 4
    assert [actor.encoder.inputs[0].moments.count.item() for actor in actors] == [96, 48, 80, 0]
    for index, actor in enumerate(actors):
        constant(actor.mlp, [index / 10, -20])
    action, state = module.predict(np.zeros((300, 3)), deterministic=False)
    assert np.unique(np.arctanh(action / 2).round(3), return_counts=True)[1] == pytest.approx(
        [100] * 3, abs=30
    )
    assert np.allclose(module.predict(np.zeros((300, 3)), state, reward=0)[0], action, atol=1e-5)


def test_smm_draws_skills_by_their_success():
    module = built("SMMModule", BOX, BOX, success_return=0.5, history=0)
    state, reward, shares = None, 0, []
    for _ in range(12):
        _, state = module.predict(np.zeros((400, 1)), state, True, deterministic=False, reward=reward)
        shares.append((reward := state[1] == 2).mean())
    assert shares[0] == pytest.approx(0.25, abs=0.07) and shares[-1] > 0.8


class Settable(Tasks):
    def set_task(self, task):
        self._label = task["pay"]


def task_data(env=Tasks, **settings):
    usual = {"held_out": 2, "total_steps": 60, "warmup_steps": 12, "replay_ratio": 2, "seed": 0}
    return MultiTaskDataModule(env, **usual | settings)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_training_task_has_an_env_and_evaluation_gets_the_others_equally(workers):
    module, logger = Subject("SACModule").module(addons=[kept := Collections()]), MemoryLogger()
    fit(module, task_data(num_workers=workers, show_task=True), Evaluation(episodes=3), logger=logger)
    assert (torch.cat(kept.seen)["observation"][..., [0, 3]] == torch.tensor([[10], [11], [12]])).all()
    assert logger.series("eval/return")[60] == 3 * 13.5


def test_tasks_can_be_given_and_stay_with_a_checkpoint(capsys):
    kept = Collections()
    fit(
        Subject("SACModule").module(addons=[kept]),
        task_data(Settable, tasks=[{"pay": 1}, {"pay": 2}], held_out=0),
    )
    assert kept.seen[0]["reward"][0].tolist() == [1, 2]
    data = task_data("rl_lightning/ActionSign-v0", tasks=[1, 1, 0], held_out=1, show_task=True)
    fit(Subject("SACModule").module(), data, Snapshot(dirpath="run"))
    cli("play run --episodes 1 --seed 0")
    scores = trainer().test(
        load("run/last.ckpt"), MultiTaskDataModule(held_out=1, show_task=True), verbose=False
    )
    assert "length 20" in capsys.readouterr().out and scores[0]["eval/length"] == 20


class Drawn(Tasks):
    def __init__(self):
        super().__init__()
        self.tasks = np.random.rand(5)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"env": "Pendulum-v1"}, "PendulumEnv has no task list. It must provide a list `tasks`"),
        ({"env": "Pendulum-v1", "tasks": [1, 2, 3]}, "must provide a method `set_task"),
        ({"env": Drawn}, "list different tasks"),
        ({"env": lambda: gymnasium.vector.SyncVectorEnv([Tasks])}, "Pass a single env"),
        ({"held_out": 5}, "none is left to train on"),
        ({"num_envs": 2}, "Raise it to 3"),
        ({"env": Settable, "tasks": [{"pay": "a"}] * 3, "show_task": True}, "show_task needs tasks that are"),
    ],
)
def test_an_unworkable_task_set_is_refused_at_setup(settings, problem):
    with pytest.raises(ValueError, match=problem):
        fit(SACModule(), task_data(**settings), limit_train_batches=0)


@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 7), st.integers(0, 99))
def test_a_minibatch_by_task_has_each_tasks_own_steps_and_recent_context(steps, tasks, context, seed):
    number, env = np.meshgrid(np.arange(steps), np.arange(3), indexing="ij")
    block = {(name,): number < 0 for name in ("terminated", "truncated")} | {("first",): number == 0}
    block |= {("observation",): 100 * env + number, ("reward",): number.astype("f")}
    fields = {key: ((), rows.dtype) for key, rows in block.items()}
    replay = Replay(
        fields, num_envs=3, capacity=60, gamma=1, per_task=TaskShape(tasks, context, recent=9)
    ).open()
    replay.add(block | {("valid",): number >= 0, ("next_observation",): block["observation",] + 1})
    batch, _ = replay.sample(3 * tasks, np.random.default_rng(seed))
    own, around = (batch[key].reshape(tasks, -1) for key in [("observation",), ("context", "observation")])
    assert (own // 100 == own[:, :1] // 100).all() and (around // 100 == own[:, :1] // 100).all()
    assert len(set(own[:, 0] // 100)) == min(tasks, 3) and (around % 100 >= steps - 9).all()
    assert (own % 100 >= steps - 20).all() and (np.diff(around[:, : min(context, steps)]) == 1).all()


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
