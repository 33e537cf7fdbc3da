"""Training on a `TensorEnv`."""

import json
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pytorch_lightning import Callback
from torch.testing import assert_close

import rl_lightning
from rl_lightning import RND, load
from rl_lightning.callbacks import AsyncThrottle, Evaluation, Snapshot, Transfer
from rl_lightning.envs.tensors import classic, pure
from rl_lightning.experiments.cli import main
from tests.support.helpers import (
    Batches,
    MemoryLogger,
    are_identical,
    collect,
    fit,
    run_script,
    small_data,
    small_ppo,
    tensors,
    trainer,
)
from tests.support.modules import LOOPS, MODULES, Subject
from tests.support.pretend_device import pretend
from tests.support.tensor_envs import Countdown, Slippery

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
NORMALISED = {"normalize_observations": True, "normalize_rewards": True}


class Pictured(Countdown):
    observation_space = spaces.Box(0, 255, (12, 10, 3), np.uint8)

    def observation(self, state):
        return (40 * state["age"]).to(torch.uint8).view(-1, 1, 1, 1).expand(-1, 12, 10, 3)


def data_for(subject, **settings):
    kind = (
        Pictured if subject.observations == "picture" else Slippery if subject.actions == "box" else Countdown
    )
    subject.env = kind
    return subject.data(env_kwargs=None, **settings)


class Program(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        self.executable = trainer.train_dataloader._sampler._tensors._program.executable


def assert_is_countdown(batch):
    (name, age, last), (next_name, next_age, action) = (
        batch[key].unbind(-1) for key in ("observation", "next_observation")
    )
    has_ended = batch["terminated"] | batch["truncated"]
    assert (
        batch["valid"].all()
        and batch["terminated"].any()
        and (batch["truncated"] & ~batch["terminated"]).any()
    )
    assert torch.equal(next_name, name) and torch.equal(next_age, age + 1)
    assert torch.equal(batch["reward"], next_age) and torch.equal(action, batch["action"] - 1.0)
    assert torch.equal(batch["terminated"], next_age > 7 * name) and torch.equal(
        batch["truncated"], next_age == 5
    )
    assert torch.equal(batch["first"], age == 0) and torch.equal(batch["first"][1:], has_ended[:-1])
    assert torch.equal(
        batch["observation"][1:][~has_ended[:-1]], batch["next_observation"][:-1][~has_ended[:-1]]
    )
    assert torch.equal(batch["previous_action"], ((last + 1) * ~batch["first"]).long())
    assert torch.equal(batch["previous_reward"], age)
    assert len(name[batch["first"]].unique()) == batch["first"].sum()


@pytest.mark.parametrize(
    ("compiled", "settings"),
    [
        (False, {}),
        (True, {}),
        (False, {"num_workers": 2}),
        (False, {"sampler": "batched", "num_workers": 1}),
        (False, {"wrappers": [gymnasium.wrappers.RecordEpisodeStatistics]}),
    ],
)
def test_rollouts_and_scores_are_what_the_three_functions_say(compiled, settings):
    log, seen = MemoryLogger(), Batches()
    data = small_data(Countdown, num_envs=4, total_steps=256, **settings)
    fit(small_ppo(compiled=compiled), data, seen, logger=log)
    assert_is_countdown(batch := torch.cat(seen.batches))
    has_ended = batch["terminated"] | batch["truncated"]
    lengths, row = batch["reward"][has_ended], dict(log.rows)[256]
    assert row["train/episodes"] == len(lengths) and row["train/length"] == pytest.approx(lengths.mean())
    assert row["train/return"] == pytest.approx((lengths * (lengths + 1) / 2).mean())
    cost = batch["next_observation"][..., 2].abs()
    assert row["info/cost"] == pytest.approx(cost.mean())
    assert row["info/final/cost"] == pytest.approx(cost[has_ended].mean())


def test_large_states_are_started_a_few_steps_at_a_time(monkeypatch):
    monkeypatch.setattr(pure, "_MOST_BYTES_OF_STARTS", 400)
    assert_is_countdown(collect(Countdown, num_envs=4, total_steps=128))


@pytest.mark.parametrize("kind", [classic.CartPole, classic.Pendulum, classic.Acrobot, classic.MountainCar])
def test_a_shipped_env_and_the_policy_are_one_native_program_that_does_what_eager_code_does(kind):
    def run(compiled, *callbacks):
        data = small_data(kind, env_kwargs={"max_episode_steps": 6}, total_steps=32)
        fit(small_ppo(compiled=compiled, n_epochs=1, batch_size=None), data, seen := Batches(), *callbacks)
        return seen.batches[0].to_dict()

    assert_close(run(True, program := Program()), run(False), atol=1e-4, rtol=1e-4)
    assert program.executable.left_to_torch == []


@pytest.mark.usefixtures("no_kernels")
class TestTheGuaranteeOfCompiledCode:
    def test_draws_are_the_same(self):
        batches = (collect(Slippery, small_ppo(compiled=each, learning_rate=0)) for each in (False, True))
        assert_close(*(each.to_dict() for each in batches))

    @pytest.mark.parametrize("name", ["PPOModule", "DQNModule"])
    def test_a_changed_attribute_takes_effect(self, name):
        subject, log, program = Subject(name), MemoryLogger(), Program()
        data = data_for(subject, total_steps=128, steps_per_epoch=64)
        fit(
            subject.module(compiled=True),
            data,
            Transfer(step=48, method="set_pay", args=[-1.0]),
            program,
            logger=log,
        )
        assert log.series("train/return")[128] < 0 < log.series("train/return")[64] and program.executable

    def test_naming_a_device_for_new_tensors_bars_nothing(self, monkeypatch):
        def on_device(batch, function, *arguments):
            with pure.DefaultDevice(batch.device):
                return function(*arguments)

        monkeypatch.setattr(pure.PureBatch, "_call", on_device)
        fit(small_ppo(compiled=True), small_data(Slippery), program := Program())
        assert program.executable is not None

    def test_an_env_that_keeps_something_in_python_runs_eagerly(self, notices):
        class Counting(Countdown):
            def transition(self, state, action):
                self.pay += 1
                return super().transition(state, action)

        batch = collect(Counting, small_ppo(compiled=True))
        pay = batch["reward"] / batch["next_observation"][..., 1]
        assert pay[:, 0].tolist() == list(range(2, 34))
        assert any(
            "Counting and the policy run eagerly, because it changes `Counting.pay`" in each
            for each in notices
        )


class StopEarly(Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = module.env_steps >= 64


def assert_resumes_exactly(subject, settings, data_settings, **flags):
    def run(folder, *callbacks, **resuming):
        module = subject.module(**{key: each() if callable(each) else each for key, each in settings.items()})
        callbacks += Snapshot(dirpath=folder, replay=subject.uses_replay), Evaluation(episodes=2)
        data, log = data_for(subject, **data_settings), MemoryLogger()
        trainer(*callbacks, logger=log, **flags).fit(module, data, **resuming)
        return module, [log.series(name).get(96) for name in ("train/return", "eval/return")]

    whole, scores = run("whole")
    torch.manual_seed(0)
    assert run("first", StopEarly())[0].env_steps == 64
    resumed, resumed_scores = run("second", ckpt_path="first/last.ckpt")
    assert whole.updates and resumed_scores == scores and None not in scores
    assert_close(tensors(resumed), tensors(whole), atol=0, rtol=0)


@pytest.mark.parametrize("name", MODULES)
def test_every_module_trains_and_resumes_exactly(name):
    assert_resumes_exactly(Subject(name), NORMALISED, {})


@pytest.mark.parametrize(
    ("name", "settings", "data_settings"),
    [
        ("PPOModule", {"compiled": True}, {}),
        ("SACModule", {"compiled": True}, {"prioritized": True}),
        ("PPOModule", {"recurrent": 4, "desired_kl": 0.01}, {"seed": None, "max_decorrelation_steps": 3}),
        ("PPOModule", {"addons": lambda: [RND(warmup_steps=8)]}, {}),
        ("DQNModule", {"target_update_interval": 32}, {"replay_ratio": 0.25}),
    ],
)
def test_so_does_a_run_that_is_compiled_or_has_more_to_remember(name, settings, data_settings):
    assert_resumes_exactly(Subject(name), settings, data_settings)


def test_a_checkpoint_that_is_saved_after_fit_has_the_envs_too():
    (first := trainer()).fit(small_ppo(), small_data(Countdown, total_steps=32))
    first.save_checkpoint("after.ckpt")
    trainer().fit(resumed := small_ppo(), small_data(Countdown), ckpt_path="after.ckpt")
    assert are_identical(tensors(resumed), tensors(fit(small_ppo(), small_data(Countdown))))


def test_another_number_of_envs_starts_afresh_and_says_so(notices):
    fit(small_ppo(), small_data(Countdown, total_steps=32), Snapshot(dirpath="run"))
    trainer(seen := Batches()).fit(small_ppo(), small_data(Countdown, num_envs=3), ckpt_path="run/last.ckpt")
    assert seen.batches[0]["first"][0].all() and any(
        "The envs start new episodes" in each for each in notices
    )


def test_seeds_decide_a_run_and_evaluation_does_not():
    def run(seed, *callbacks):
        return tensors(fit(small_ppo(), small_data(Slippery, seed=seed, steps_per_epoch=32), *callbacks))

    assert are_identical(run(0), run(0, Evaluation(episodes=3))) and not are_identical(run(0), run(1))


def test_decorrelation_staggers_the_envs():
    batch = collect(
        "rl_lightning/TensorPendulum-v0", num_envs=16, max_decorrelation_steps=199, rollout_steps=200
    )
    assert len(batch["truncated"].long().argmax(0).unique()) > 8


def test_evaluation_scores_what_one_gymnasium_env_would():
    module = fit(small_ppo(), small_data(classic.CartPole))

    def score(**settings):
        return trainer(Evaluation(episodes=5, **settings)).test(
            module, small_data(classic.CartPole), verbose=False
        )

    assert score() == score(num_envs=2) == score(wrappers=[gymnasium.wrappers.RecordEpisodeStatistics])


def test_masks_in_the_observation_are_obeyed():
    class Masked(Countdown):
        observation_space = spaces.Dict(action_mask=spaces.MultiBinary(3))

        def observation(self, state):
            return {"action_mask": state["age"][:, None] % 3 == torch.arange(3)}

    module, seen = small_ppo(), Batches()
    fit(module, small_data(Masked), seen, Evaluation(episodes=2))
    batch = torch.cat(seen.batches)
    assert module.saw_masks and torch.equal(batch["action"], batch["observation", "action_mask"].argmax(-1))


def test_the_command_line_trains_plays_and_collects(capsys):
    options = "--data.env rl_lightning/TensorCartPole-v0 --data.total_steps 64 --data.rollout_steps 8"
    main(f"fit --model PPOModule {options} --trainer.accelerator cpu".split())
    (checkpoint,) = map(str, Path().rglob("last.ckpt"))
    main(["play", checkpoint, "--video", "film.mp4", "--max_episode_steps", "3"])
    assert "length 3 (cut short)" in capsys.readouterr().out and Path("film.mp4").stat().st_size
    assert list(rl_lightning.collect("set", load(checkpoint), episodes=3, num_envs=2).rglob("*.hdf5"))


def test_it_trains_asynchronously():
    subject = Subject("DQNModule")
    assert fit(subject.module(), data_for(subject), AsyncThrottle()).updates


@pytest.mark.skipif(sys.platform != "linux", reason="pins ranks")
@pytest.mark.usefixtures("forked")
def test_ranks_have_envs_of_their_own_and_resume_them():
    script = """
        import json
        from rl_lightning.callbacks import Snapshot
        from tests.support.helpers import Batches, small_data, small_ppo, tensors, trainer
        from tests.support.tensor_envs import Slippery

        run = trainer(seen := Batches(), Snapshot(dirpath="{name}"), devices=2, strategy="ddp")
        run.fit(module := small_ppo(), small_data(Slippery, total_steps={steps}), ckpt_path={path})
        with open(f"{name}{{run.global_rank}}.json", "w") as file:
            weights = [each.tolist() for each in tensors(module).values()]
            json.dump([seen.batches[-1]["observation"].tolist(), weights], file)
    """
    for name, steps, path in (
        ("whole", 128, None),
        ("first", 64, None),
        ("second", 128, '"first/last.ckpt"'),
    ):
        run_script(script.format(name=name, steps=steps, path=path))
    whole, second = (
        [json.loads(Path(f"{name}{rank}.json").read_text()) for rank in (0, 1)]
        for name in ("whole", "second")
    )
    assert whole == second and whole[0][0] != whole[1][0] and whole[0][1] == whole[1][1]


@pytest.mark.parametrize("name", [*LOOPS, "R2D1Module"])
@pytest.mark.parametrize(("kind", "settings"), [("cuda", {}), ("mps", {"sampler_device": "mps"})])
def test_it_lives_on_a_gpu(name, kind, settings):
    class Where(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.kinds = {rows.device.type for rows in trainer.train_dataloader._sampler._block.values()}

    subject = Subject(name)
    callbacks = (
        (where := Where()),
        Evaluation(episodes=2),
        Snapshot(dirpath="run", replay=subject.uses_replay),
    )
    with pretend(kind):
        module = fit(
            subject.module(**NORMALISED), data_for(subject, **settings), *callbacks, accelerator="auto"
        )
    assert module.updates and where.kinds == {kind} and are_identical(load("run/last.ckpt"), module)
    trainer().fit(subject.module(**NORMALISED), data_for(subject, total_steps=128), ckpt_path="run/last.ckpt")


TABLE = torch.tensor([1.0, 2.0, 3.0])


def test_its_tensors_go_to_the_gpu_with_it_and_one_that_cannot_is_named():
    class Tabled(Countdown):
        table = TABLE

        def transition(self, state, action):
            state, _, terminated, _ = super().transition(state, action)
            return state, self.table[action + 1], terminated

    class Stranded(Tabled):
        table = property(lambda self: TABLE)

    with pretend("cuda"):
        assert fit(small_ppo(), small_data(Tabled), Evaluation(episodes=1), accelerator="auto").updates
        with pytest.raises(
            ValueError, match=r'Stranded\.transition cannot run on cuda.* sampler_device="cpu"'
        ):
            fit(small_ppo(), small_data(Stranded), accelerator="auto")
        assert fit(small_ppo(), small_data(Stranded, sampler_device="cpu"), accelerator="auto").updates


@needs_cuda
@pytest.mark.parametrize("compiled", [False, True])
def test_rollouts_on_a_real_gpu(compiled):
    seen, program = Batches(), Program()
    data = small_data(Countdown, num_envs=4, total_steps=256)
    fit(small_ppo(compiled=compiled), data, seen, program, accelerator="gpu", devices=1)
    assert_is_countdown(torch.cat(seen.batches).cpu())
    assert (program.executable is not None) == compiled


@needs_cuda
@pytest.mark.parametrize("name", LOOPS)
def test_a_real_gpu_resumes_exactly(name):
    assert_resumes_exactly(Subject(name), {"compiled": True, **NORMALISED}, {}, accelerator="gpu", devices=1)


@pytest.mark.parametrize("name", LOOPS)
def test_torchs_noise_is_distributed_as_numpys(name):
    subject = Subject(name)
    policy = fit(subject.module(), subject.data(total_steps=8)).policy
    shares = [0.02, 0.25, 0.5, 0.75, 0.98]
    by_numpy = policy.draw_noise(np.random.default_rng(0), 50_000)
    by_torch = policy.draw_noise_on(torch.device("cpu"), torch.Size([50_000]))
    np.testing.assert_allclose(
        *(np.quantile(each, shares, axis=0) for each in (by_numpy, by_torch)), atol=0.1
    )


def test_a_policys_own_noise_is_used():
    class Steady(rl_lightning.nn.Actor):
        def draw_noise(self, generator, steps):
            return np.tile([0.0, 0.0, 99.0], (steps, 1))

    class Steered(rl_lightning.PPOModule):
        def build_networks(self, spec):
            super().build_networks(spec)
            self.policy.__class__ = Steady

    assert (collect(Countdown, small_ppo(Steered))["action"] == 2).all()


def test_one_that_must_be_stepped_singly_says_so(notices):
    fit(small_ppo(), small_data(Countdown, wait_reset=True))
    assert any("stepped one env at a time" in each for each in notices)


def test_training_and_evaluation_may_not_share_one_tensor_env():
    shared = classic.CartPole()
    with pytest.raises(ValueError, match="same CartPole object twice"):
        fit(small_ppo(), small_data(lambda: shared), Evaluation(episodes=1))
