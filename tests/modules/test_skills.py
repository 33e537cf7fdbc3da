"""DIAYN and SMM."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning.callbacks import Snapshot
from tests.support.cli import cli
from tests.support.helpers import Collections, fit
from tests.support.losses import BOX, built, constant, one_step, values
from tests.support.modules import Subject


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
        cli(f"play run --skill {skill} --episodes 1 --import tests.support.helpers")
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
