"""Training on stored data, and on from a saved encoder."""

from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping

from rl_lightning import Addon, ATCModule, DQNModule, PPOModule, collect, load
from rl_lightning.callbacks import AsyncThrottle, Evaluation, Snapshot
from rl_lightning.envs.tasks import Counter
from tests.support.cli import cli, last, rows
from tests.support.datasets import arrays, save, stored
from tests.support.helpers import KeepReplay, MemoryLogger, are_identical, fit, small_data, tensors, trainer
from tests.support.modules import MODULES, Subject

DOT = "rl_lightning/Dot-v0"


class Seen(Addon):
    def __init__(self):
        super().__init__()
        self.pairs = []

    def transform_minibatch(self, batch):
        self.pairs += torch.cat([batch["observation"], batch["next_observation"]], -1)[0].tolist()
        return batch

    def episodes(self):
        return {pair[1] for pair in self.pairs}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_trains_on_stored_data_or_says_why_not(name):
    subject = Subject(name)
    collect("set", env=subject.env, env_kwargs={"max_episode_steps": 7}, steps=42, seed=0)
    module, data, logger = subject.module(), stored(total_steps=4, steps_per_epoch=2), MemoryLogger()
    if not (subject.uses_replay and module.data_needs().replay.takes_stored_data):
        with pytest.raises(ValueError, match=f"{name} learns from .* cannot use an OfflineDataModule"):
            fit(module, data)
        return
    fit(module, data, Evaluation(episodes=1), logger=logger)
    assert module.updates == 4 and list(logger.series("eval/return")) == [2, 4]
    assert list(logger.series("val/loss")) == [2, 4] * module.validates


@pytest.mark.parametrize("capacity", [None, 70], ids=["in memory", "streamed"])
def test_training_sees_every_episode_but_the_held_out_ones_and_no_pair_crosses_one(capacity, monkeypatch):
    monkeypatch.setattr("rl_lightning.data.datasets.combined._MOST_BLOCK_STEPS", 16)
    collect("set", env=Counter, episodes=60)
    data = stored(validation=0.25, replay_capacity=capacity, total_steps=200, steps_per_epoch=4)
    module = fit(
        Subject("ATCModule").module(addons=[seen := Seen()], batch_size=32), data, keep := KeepReplay()
    )
    assert len(data.held_out_episodes) == 15 and seen.episodes() == set(range(60)) - set(
        data.held_out_episodes
    )
    assert all(pair[4] == pair[1] and pair[5] == min(pair[2] + 3, 5) for pair in seen.pairs if not capacity)
    assert all(pair[4] == pair[1] and pair[5] > pair[2] for pair in seen.pairs)
    assert len(keep.replay) <= (capacity or 225) and module.updates == 200


def test_validation_is_monitored_and_leaves_training_as_it_was():
    collect("set", env=Counter, episodes=20, seed=0)
    subject, logger = Subject("VAEModule"), MemoryLogger()
    callbacks = (
        Snapshot(dirpath="run", mode="best", monitor="val/loss"),
        EarlyStopping("val/loss", patience=9),
    )
    module = fit(subject.module(), stored(), *callbacks, logger=logger)
    losses = logger.series("val/loss")
    assert load("run/best.ckpt").env_steps == min(losses, key=losses.get)
    assert trainer().validate(load("run/last.ckpt"), stored(), verbose=False)[0]["val/loss"] == pytest.approx(
        losses[40]
    )
    assert are_identical(module, fit(subject.module(), stored(), limit_val_batches=0))
    trainer().fit(resumed := subject.module(), stored(total_steps=60), ckpt_path="run/last.ckpt")
    assert resumed.updates == 60


@pytest.mark.parametrize(
    ("settings", "callback", "problem"),
    [
        ({"path": "nowhere"}, None, "no data set at nowhere"),
        ({"env": "Pendulum-v1"}, None, "In data.npz, observations has rows of shape"),
        ({"validation": 0.9}, None, "has 3 episodes. With 3 held out"),
        ({}, AsyncThrottle(), "AsyncThrottle has no work"),
        ({}, Evaluation(), "does not name an env"),
    ],
)
def test_refusals(settings, callback, problem):
    with pytest.raises((ValueError, FileNotFoundError), match=problem):
        data = stored(**{"path": save("data.npz", arrays())} | settings)
        fit(Subject("BEARModule").module(), data, *filter(None, [callback]))


def test_a_prefill_replaces_the_warm_up_and_is_not_counted():
    collect("set", env=Counter, env_kwargs={"label": 7}, episodes=30)
    data = small_data(Counter, env_kwargs={"label": 1}, prefill="set", replay_ratio=32)
    module = fit(DQNModule(addons=[seen := Seen()]), data, keep := KeepReplay())
    assert (module.env_steps, module.updates, len(keep.replay)) == (64, 64, 64 + 150)
    assert {pair[0] for pair in seen.pairs} == {1, 7} and all(pair[:2] == pair[3:5] for pair in seen.pairs)


@pytest.fixture
def pretrained():
    collect("set", env=DOT, steps=100)
    return fit(
        ATCModule(latent_size=5, channels=2, batch_size=4), stored(total_steps=3), Snapshot(dirpath="atc")
    )


@pytest.mark.parametrize(
    "name", ["PPOModule", "DQNModule", "DiscreteSACModule", "DreamerModule", "MuZeroModule"]
)
def test_an_agent_takes_a_saved_encoder_frozen_or_tuned_and_then_stands_alone(name, pretrained):
    subject = Subject(name)
    tuned = fit(subject.module(encoder={"path": "atc", "frozen": False}), subject.data(DOT, total_steps=32))
    frozen = fit(
        subject.module(encoder="atc/last.ckpt"), subject.data(DOT, total_steps=32), Snapshot(dirpath="run")
    )
    Path("atc/last.ckpt").unlink()
    assert are_identical(load("run/last.ckpt"), frozen)
    trunk = pretrained.encoder.network.trunk
    assert are_identical(frozen.policy_encoder().network.trunk, trunk) and frozen.policy_encoder().size == 128
    moves = [
        (own - tensors(trunk)[key]).abs().max()
        for key, own in tensors(tuned.policy_encoder().network.trunk).items()
    ]
    assert 0 < max(moves) < 0.05


def test_an_encoder_of_the_wrong_shape_is_named(pretrained):
    with pytest.raises(
        ValueError, match=r"atc/last.ckpt does not fit this env's observation: .*\(24, 24, 3\)"
    ):
        fit(PPOModule(encoder="atc/last.ckpt"))
    assert pretrained.embed(np.zeros((24, 24, 3), "B")).shape == (5,)


def test_the_three_commands_run_on_pong():
    quick = "--trainer.accelerator cpu --model.batch_size 8"
    cli("collect --env ALE/Pong-v5 --steps 200 --num_envs 2 --out pong")
    cli(f"fit --model ATCModule --data.path pong --data.total_steps 3 {quick}")
    agent = "--data.env ALE/Pong-v5 --data.num_envs 1 --data.rollout_steps 8 --data.total_steps 8"
    cli(f"fit --model.encoder runs/version_0 {agent} {quick} --trainer.limit_val_batches 0")
    assert float(rows("runs/version_0/progress.csv")[-1]["val/loss"]) > 0
    agents, pretrained = (load(last(run)).policy_encoder() for run in (1, 0))
    assert are_identical(agents.network.trunk, pretrained.network.trunk) and agents.size == 512
