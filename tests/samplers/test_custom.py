"""Samplers that a user has written, from public names alone."""

import functools
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml

from rl_lightning import ConstrainedPPOModule, DQNModule, R2D1Module, SACModule, Sampler, load
from rl_lightning.callbacks import AsyncThrottle, Evaluation, Snapshot, Transfer
from rl_lightning.envs.tasks import Counter
from tests.support.cli import cli, last
from tests.support.helpers import (
    Batches,
    KeepReplay,
    MemoryLogger,
    are_identical,
    collect,
    fit,
    small_data,
    small_ppo,
    trainer,
)

pytestmark = pytest.mark.usefixtures("no_kernels")


class Bonus(Sampler):
    def __init__(self, bonus=1.0):
        self.bonus = bonus

    def collect(self):
        fields = super().collect()
        fields["reward"] += self.bonus
        return fields


class OwnLoop(Sampler):
    def start(self):
        count = self.context.num_envs
        self.envs = self.make_envs()
        self.seen = np.stack([env.reset(seed=self.context.seed + n)[0] for n, env in enumerate(self.envs)])
        self.reward, self.first, self.is_closed = np.zeros(count), np.ones(count, bool), False

    def make_envs(self):
        return [self.make_env(index) for index in range(self.context.num_envs)]

    def collect(self):
        rows = []
        for _ in range(self.context.rollout_steps):
            actions, row = self.act(self.seen, self.reward, self.first)
            results = [env.step(action)[:4] for env, action in zip(self.envs, actions, strict=True)]
            seen, self.reward, terminated, truncated = map(np.array, zip(*results, strict=True))
            outcome = {"reward": self.reward, "terminated": terminated, "truncated": truncated}
            rows.append({**row, **outcome, "next_observation": seen})
            self.seen, self.first = seen.copy(), terminated | truncated
            for index in np.flatnonzero(self.first):
                self.seen[index] = self.envs[index].reset()[0]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    def close(self):
        self.is_closed = True


class Edited(Sampler):
    def __init__(self, edit):
        self.edit = edit

    def collect(self):
        return self.edit(super().collect())


class Paying(gymnasium.RewardWrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.amount = 1.0

    def pay(self, amount):
        self.amount = amount

    def reward(self, reward):
        return self.amount


def small_dqn():
    return DQNModule(batch_size=8, hidden_sizes=[8])


@pytest.mark.parametrize(
    ("make", "settings"),
    [(small_ppo, {}), (lambda: small_ppo(recurrent=4), {}), (small_dqn, {"warmup_steps": 16})],
)
def test_the_base_class_trains_as_the_serial_sampler_does(make, settings):
    serial, own = (fit(make(), small_data(sampler=each, **settings)) for each in ("serial", Sampler))
    assert own.updates and are_identical(serial, own)


@pytest.mark.parametrize(
    "sampler",
    [
        Bonus(2.0),
        functools.partial(Bonus, bonus=2.0),
        {"class_path": f"{__name__}.Bonus", "init_args": {"bonus": 2.0}},
    ],
)
def test_a_subclass_changes_what_is_learnt_from_and_not_the_scores(sampler):
    assert (collect("CartPole-v1", sampler=sampler)["reward"] == 3).all()
    fit(None, small_data(sampler=sampler), logger=(log := MemoryLogger()))
    assert log.series("train/return") == log.series("train/length") != {}


def test_a_loop_of_ones_own_teaches_ppo_with_evaluation_and_resumes():
    first, later, log = OwnLoop(), OwnLoop(), MemoryLogger()
    settings = {"num_envs": 4, "rollout_steps": 64, "steps_per_epoch": 2048}
    module = small_ppo(hidden_sizes=[32], n_epochs=8, batch_size=64, learning_rate=3e-3)
    callbacks = Evaluation(episodes=4), Snapshot(dirpath="run")
    fit(module, small_data(sampler=first, total_steps=2048, **settings), *callbacks)
    data = small_data(sampler=later, total_steps=4096, **settings)
    trainer(Evaluation(episodes=4), logger=log).fit(load("run/last.ckpt"), data, ckpt_path="run/last.ckpt")
    assert log.series("eval/return")[4096] > 60  # Random play scores about 22.
    assert log.series("train/return") == log.series("train/length") != {}
    assert (first.context.env_steps, later.context.env_steps) == (0, 2048)
    assert first.context.seed != later.context.seed and first.is_closed and later.is_closed


@pytest.mark.parametrize(
    ("make", "env"),
    [
        (lambda: SACModule(batch_size=8, hidden_sizes=[8]), "Pendulum-v1"),
        (lambda: R2D1Module(batch_size=2, sequence_length=4, burn_in=2, recurrent=4), "CartPole-v1"),
    ],
)
def test_a_loop_of_ones_own_fills_replay_with_evaluation_and_resumes(make, env):
    settings = {"sampler": OwnLoop, "warmup_steps": 32, "rollout_steps": 4, "replay_ratio": 1}
    first = fit(make(), small_data(env, **settings), Snapshot(dirpath="run", replay=True))
    module, kept, log = make(), KeepReplay(), MemoryLogger()
    data = small_data(env, total_steps=128, **settings)
    trainer(kept, Evaluation(episodes=1), logger=log).fit(module, data, ckpt_path="run/last.ckpt")
    assert len(kept.replay) == 128 and module.updates > first.updates > 0 and 128 in log.series("eval/return")


def test_act_records_what_the_serial_sampler_does():
    serial, own = (
        collect(lambda: Counter(label=1), small_ppo(recurrent=4), sampler=each, total_steps=32)
        for each in ("serial", OwnLoop)
    )
    assert set(own.keys(True, True)) == set(serial.keys(True, True))
    for key, values in serial.items(True, True):
        torch.testing.assert_close(own[key], values, msg=str(key))


def without(name):
    return lambda fields: {key: values for key, values in fields.items() if key != name}


def changed(name, change):
    return lambda fields: fields | {name: change(fields[name])}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda fields: None, "a NoneType. It must return a dict"),
        (without("reward"), r"no 'reward'. Record it from what came of each step, in the shape \(16, 2\)"),
        (without("action"), "no 'action'. Record it from what `act` returns"),
        (lambda fields: fields | {"rewards": 0}, "'rewards', .* Did you mean 'reward'"),
        (changed("reward", np.transpose), r"'reward' in the shape \(2, 16\). Make it \(16, 2\)"),
        (changed("reward", lambda values: values * np.nan), "nan in 'reward', at step 0 of env 0"),
        (changed("reward", lambda values: values.astype(str)), "'reward' as <U.*Make it float32"),
        (changed("action", lambda values: values + 0.5), r"\.5 in 'action'.*int64"),
        (changed("action", lambda values: values + 2), r"an action outside Discrete\(2\)"),
        (changed("valid", np.zeros_like), "no step that is 'valid'"),
        (changed("first", np.zeros_like), "a wrong 'first' at step 0 of env 0"),
        (changed("observation", lambda values: 2 * values), "an 'observation' at step 1 of env 0 that is"),
    ],
)
def test_what_it_returns_is_checked(edit, message):
    with pytest.raises(ValueError, match=f"Edited.collect returned .*{message}"):
        fit(None, small_data(sampler=Edited(edit)))


def test_info_that_a_module_reads_is_asked_for_and_act_checks_its_arguments():
    with pytest.raises(ValueError, match="no 'info/cost'"):
        fit(small_ppo(ConstrainedPPOModule), small_data("rl_lightning/Hazard-v0", sampler=OwnLoop))

    class Unbatched(Sampler):
        def collect(self):
            self.act(np.zeros(4), np.zeros(2), np.ones(2, bool))

    with pytest.raises(ValueError, match=r"`act` needs observation in the shape \(2, 4\), not \(4,\)"):
        fit(None, small_data(sampler=Unbatched))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_workers": 2}, "leave out num_workers"),
        ({"worker_restarts": 1}, "leave out worker_restarts"),
        ({"sampler_device": "cpu"}, "leave out sampler_device"),
        ({"wait_reset": True}, "leave out wait_reset"),
        ({"max_decorrelation_steps": 3}, "and max_decorrelation_steps"),
        ({"sampler": {"class_path": "os.mkdir", "init_args": {"path": "made"}}}, "subclass of rl_lightning"),
        ({"sampler": functools.partial(Bonus, bonsu=1)}, "no argument 'bonsu'. Did you mean 'bonus'"),
        ({"sampler": functools.partial(OwnLoop, bonus=1)}, "OwnLoop takes no arguments"),
        ({"sampler": "nowhere.Mine"}, "sampler='nowhere.Mine' is not an importable"),
    ],
)
def test_what_it_cannot_honour_is_refused_at_once(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        small_data(**{"sampler": Bonus} | settings)
    assert not Path("made").exists()


def test_it_cannot_be_asynchronous():
    with pytest.raises(ValueError, match="Drop AsyncThrottle"):
        fit(None, small_data(sampler=Bonus), AsyncThrottle())


@pytest.mark.parametrize("sampler", [Sampler, OwnLoop])
@pytest.mark.parametrize("step", [0, 32])
def test_a_transfer_reaches_its_envs(sampler, step):
    fit(
        None,
        small_data(Paying, sampler=sampler),
        Transfer(step=step, method="pay", args=[5.0]),
        seen := Batches(),
    )
    assert [batch["reward"].unique().tolist() for batch in seen.batches] == [[1.0 if step else 5.0], [5.0]]


def test_a_transfer_that_cannot_reach_its_envs_is_refused():
    class Hidden(OwnLoop):
        def make_envs(self):
            return [Paying(), Paying()]

    with pytest.raises(ValueError, match=r"Hidden has envs of its own.*`call_envs`"):
        fit(None, small_data(Paying, sampler=Hidden), Transfer(step=32, method="pay", args=[5.0]))


def test_one_that_hangs_ends_the_run_and_is_closed():
    class Hanging(OwnLoop):
        def collect(self):
            time.sleep(60)

    with pytest.raises(RuntimeError, match="hangs"):
        fit(None, small_data(sampler=(sampler := Hanging()), worker_timeout=0.5))
    assert sampler.is_closed


def test_the_command_line_names_it_and_a_found_config_does_not():
    short = "fit --data.num_envs 2 --data.rollout_steps 16 --model.batch_size 16 --evaluation.episodes 1"
    short += " --trainer.accelerator cpu --seed_everything 0"
    named = {"class_path": f"{__name__}.Bonus", "init_args": {"bonus": 2.0}}
    Path("own.yaml").write_text(yaml.safe_dump({"data": {"sampler": named}}))
    cli(f"{short} --config own.yaml --data.total_steps 32")
    assert yaml.safe_load(Path("runs/version_0/config.yaml").read_text())["data"]["sampler"] == named
    with pytest.raises(SystemExit, match=r"may name code to run, in data\.sampler"):
        cli(f"{short} --resume --data.total_steps 64")
    cli(f"{short} --config own.yaml --resume --data.total_steps 64")
    assert load(last(0)).env_steps == 64

    cli(f"{short} --data.total_steps 32 --run_dir stock")
    with pytest.raises(SystemExit, match=r"The run in stock has .*data\.sampler"):
        cli(f"{short} --data.sampler {__name__}.OwnLoop --resume --run_dir stock")
    cli(f"{short} --data.sampler {__name__}.OwnLoop --data.total_steps 32")
    assert load(last(1)).env_steps == 32
