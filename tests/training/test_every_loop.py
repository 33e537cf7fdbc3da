"""What the loops do for every module, on one module for each loop."""

import copy
import functools
import math
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.testing import assert_close

from rl_lightning import Addon, SamplerDataModule, load
from rl_lightning.callbacks import AsyncThrottle, Evaluation, Snapshot
from rl_lightning.envs.tasks import Counter
from tests.support.envs import clipped_lives
from tests.support.helpers import MemoryLogger, NormEncoder, Watch, are_identical, fit, tensors, trainer
from tests.support.modules import LOOPS, Subject

COLLECTION = 8


@pytest.fixture(params=LOOPS)
def subject(request):
    return Subject(request.param)


class Tally(Addon):
    total = 0.0

    def transform_collection(self, batch):
        self.total += float(batch["next_observation"].sum())
        return batch


def test_one_seed_gives_one_run_whether_or_not_it_is_evaluated(subject):
    def run(seed, *callbacks):
        module = subject.module(normalize_observations=True, normalize_rewards=True, encoder=NormEncoder)
        return fit(module, subject.data(seed=seed), *callbacks)

    first = run(1)
    assert are_identical(first, run(1, Evaluation(episodes=2, deterministic=False)))
    assert not are_identical(first, run(2))


def test_asynchronous_workers_give_the_same_steps_and_updates_as_the_serial_sampler(subject):
    """With a learning rate of 0 it cannot matter which weights act, so the experience must be equal too."""

    def run(*callbacks):
        explores = "exploration_fraction" in subject.module().init_arguments
        still = {"exploration_fraction": 0} if explores else {}
        module, logger = subject.module(learning_rate=0, addons=[Tally()], **still), MemoryLogger()
        data = subject.data(**{"prioritized": True} if subject.uses_replay else {})
        return fit(module, data, *callbacks, logger=logger), logger.series("async/policy_lag")

    (serial, no_lags), (overlapped, lags) = run(), run(AsyncThrottle())
    assert (overlapped.env_steps, overlapped.updates) == (96, serial.updates)
    assert overlapped.addons[0].total == serial.addons[0].total != 0
    assert lags[96] > 0 and not no_lags


def test_it_stops_anneals_evaluates_and_saves_at_the_marks(subject, tmp_path):
    logger = MemoryLogger()
    module = subject.module(learning_rate="linear:1e-3:0")
    callbacks = Evaluation(episodes=1), Snapshot(dirpath="run", mode="all")
    fit(
        module,
        subject.data(total_steps=250, steps_per_epoch=100),
        *callbacks,
        logger=logger,
        log_every_n_steps=1,
    )
    marks = [math.ceil(mark / COLLECTION) * COLLECTION for mark in (100, 200, 250)]
    assert module.env_steps == marks[-1]
    assert list(logger.series("eval/return")) == marks
    assert sorted(load(path).env_steps for path in tmp_path.glob("run/step-*.ckpt")) == marks
    for step in marks:
        expected = 1e-3 * max(1 - step / 250, 0)
        assert logger.series("train/learning_rate")[step] == pytest.approx(
            expected, abs=1.01e-3 * COLLECTION / 250
        )
    for name in ("train/return", "loss/total", "time/steps_per_second", "time/updates_per_second"):
        assert logger.series(name), name
    shares = [logger.series(f"time/{name}_share")[marks[1]] for name in ("sampling", "learning")]
    assert min(shares) > 0 and sum(shares) <= 1


def test_the_trainers_limits_and_stock_callbacks_work(subject):
    limited = trainer(max_steps=3)
    limited.fit(subject.module(), subject.data(total_steps=None))
    assert limited.global_step == 3
    best = ModelCheckpoint("best", monitor="eval/length")
    stopping = EarlyStopping("eval/length", patience=1, min_delta=100)
    module = subject.module(compiled=False)
    fit(
        module,
        subject.data(total_steps=1e6),
        Evaluation(episodes=1),
        best,
        stopping,
        enable_checkpointing=True,
    )
    assert module.env_steps == 64 and load(best.best_model_path).env_steps in (32, 64)


def test_a_checkpoint_holds_the_whole_module_and_reproduces_its_score(subject):
    logger = MemoryLogger()
    module = subject.module(normalize_observations=True, encoder=NormEncoder)
    data = subject.data(env_kwargs={"max_episode_steps": 30})
    fit(module, data, Evaluation(episodes=3), Snapshot(dirpath="run"), logger=logger)
    restored = load("run/last.ckpt")
    assert type(restored) is type(module) and are_identical(restored, module)
    assert (restored.env_steps, restored.updates) == (96, module.updates)
    # Defaults are stored, so that they are free to change.
    assert "optimizer" in torch.load("run/last.ckpt")["state_dict"]["_extra_state"]["arguments"]
    assert restored.init_arguments["gamma"] == module.gamma
    (scores,) = trainer(Evaluation(episodes=3)).validate(restored, SamplerDataModule(), verbose=False)
    assert scores["eval/return"] == logger.series("eval/return")[96]
    assert are_identical(pickle.loads(pickle.dumps(module)), copy.deepcopy(module))


def test_a_resumed_run_goes_on_from_the_checkpoint(subject):
    first, watch = fit(subject.module(), subject.data(), Snapshot(dirpath="run")), Watch()
    resumed = subject.module()
    trainer(watch).fit(resumed, subject.data(total_steps=192), ckpt_path="run/last.ckpt")
    assert_close(
        watch.optimizers,
        [each["state"] for each in torch.load("run/last.ckpt")["optimizer_states"]],
        rtol=0,
        atol=0,
    )
    assert are_identical(watch.start, tensors(first)) and not are_identical(resumed, first)
    warmup = 16 if first.data_needs().replay else 0  # With its replay, it does not warm up again.
    least = first.updates * (192 - warmup) // (96 - warmup)  # `first` may be owed part of an update.
    assert resumed.env_steps == 192 and least <= resumed.updates <= least + bool(warmup)


def test_reported_returns_are_whole_games_and_raw(subject):
    logger = MemoryLogger()
    data = subject.data(subject.acting_in(functools.partial(clipped_lives, record=True)))
    fit(subject.module(normalize_rewards=True), data, Evaluation(episodes=2), logger=logger)
    assert {*logger.series("train/return").values(), *logger.series("eval/return").values()} == {300}


def test_a_nan_from_an_env_is_named(subject):
    def broken():
        env = Counter(label=1)
        return gymnasium.wrappers.TransformObservation(
            env, lambda seen: seen / (seen[1] < 3), env.observation_space
        )

    with pytest.raises(ValueError, match="Env 0 returned a NaN"), np.errstate(all="ignore"):
        fit(subject.module(), subject.data(subject.acting_in(broken)))


class Bonus(Addon):
    def build(self, spec, feature_size):
        self.head = nn.Linear(feature_size, 1)

    def transform_collection(self, batch):
        return batch.set("bonus", torch.full_like(batch["reward"], 5))

    def transform_minibatch(self, batch):
        return batch.set("bonus", 2 * batch["bonus"])

    def losses(self, batch, features):
        return {"guess": (self.head(features) - 1).square().mean(), "bonus": batch["bonus"].mean()}


def test_addons_change_batches_and_are_trained(subject):
    watch = Watch()
    module = fit(subject.module(addons=[Bonus()]), subject.data(), watch)
    assert module.step_metrics["loss/bonus"] == 10
    assert not torch.equal(module.addons[0].head.bias, watch.start["addons.0.head.bias"])
