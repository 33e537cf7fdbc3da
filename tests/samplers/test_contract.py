"""Every sampler against one contract, and what becomes of a worker that dies."""

import contextlib
import dataclasses
import functools
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from pytorch_lightning import Callback

from rl_lightning import DQNModule, SamplerDataModule
from rl_lightning.callbacks import AsyncThrottle, Evaluation, Snapshot, Transfer
from rl_lightning.core.policy import Policy
from rl_lightning.envs.calls import EnvCall
from rl_lightning.envs.maker import EnvMaker
from rl_lightning.samplers import ray_actors, ray_cluster
from rl_lightning.samplers.base import SamplerConfig
from rl_lightning.samplers.batched import BatchedCollector
from rl_lightning.samplers.parallel import ParallelSampler
from rl_lightning.samplers.process import WorkerError
from rl_lightning.samplers.ray_sampler import RaySampler
from rl_lightning.samplers.serial import SerialSampler
from rl_lightning.samplers.worker_pool import FaultTolerance
from tests.support.envs import Adjustable, Faulty
from tests.support.extras import needs_ray
from tests.support.helpers import (
    Batches,
    KeepReplay,
    MemoryLogger,
    are_identical,
    eventually,
    fit,
    leftovers,
    small_data,
    small_ppo,
    trainer,
    workers,
)
from tests.support.modules import Subject

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def reporting_policy():
    class Reporting(Policy):  # Local, so that it travels by value and workers do not import this file.
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))
            self.register_buffer("buffer", torch.zeros((), dtype=torch.int64), persistent=False)

        def initial_state(self, count):
            return {"age": torch.zeros(count)}

        def act(self, step, state, explore):
            age = state["age"] * ~step.first + 1
            return step.first.long(), {"age": age}, {"age": age, "seen": 0 * age + self.weight + self.buffer}

    return Reporting()


def served(alternates, tolerance=None):
    return functools.partial(
        BatchedCollector, cpus=[None] * 2, tolerance=tolerance or FaultTolerance(), alternates=alternates
    )


def require_the_contract(make, ahead, compiled=False):
    policy, job = reporting_policy(), SamplerConfig(EnvMaker(Adjustable, {"length": 3}), 3, 4, seed=0)
    with contextlib.closing(make(dataclasses.replace(job, ahead=ahead, compiled=compiled))) as sampler:
        sampler.start(policy)
        for requested in range(5 + ahead):
            with torch.no_grad():
                policy.weight += 1
                policy.buffer += 10
            if requested == 3:
                sampler.call(EnvCall("transfer", (2.0,), {"times": 3}))
            sampler.follow(policy)
            sampler.request()
            if (turn := requested - ahead) < 0:
                continue
            block, statistics = sampler.receive()
            steps = np.tile(np.arange(4 * turn, 4 * turn + 4)[:, None] % 3, 3)
            assert (block["seen",] == 11 * (turn + 1)).all()
            assert (block["reward",] == (6 if turn >= 3 else 1)).all() and block["valid",].all()
            assert (block["observation",][..., 2] == steps).all()
            assert (block["next_observation",][..., 2] == steps + 1).all()
            assert (block["terminated",] == (steps == 2)).all() and (block["first",] == (steps == 0)).all()
            assert (block["age",] == steps + 1).all() and (block["action",] == (steps == 0)).all()
            assert (block["state", "age"] == (turn and (4 * turn - 1) % 3 + 1)).all()
            assert len(set(block["observation",][0, :, 0])) == 3
            assert statistics.lengths == [3] * (steps == 2).sum() and statistics.sampling_seconds > 0
        sampler.close()


@pytest.mark.parametrize(
    ("make", "ahead", "compiled"),
    [
        pytest.param(SerialSampler, 0, False, id="serial"),
        pytest.param(SerialSampler, 0, True, id="serial, compiled"),
        pytest.param(
            lambda job: ParallelSampler(job, [None] * 2),
            0,
            True,
            id="parallel",
        ),
        pytest.param(lambda job: ParallelSampler(job, [None] * 2), 2, False, id="parallel, ahead"),
        pytest.param(lambda job: SerialSampler(job, served(False)), 0, False, id="batched"),
        pytest.param(lambda job: SerialSampler(job, served(True)), 0, True, id="alternating"),
        pytest.param(
            lambda job: ParallelSampler(job, [None], None, served(True)),
            1,
            False,
            id="served, ahead",
            marks=pytest.mark.fresh_workers,
        ),
    ],
)
def test_the_sampler_contract(make, ahead, compiled):
    require_the_contract(make, ahead, compiled)
    assert not leftovers()


@pytest.mark.parametrize("sampler", ["parallel", "batched", "alternating"])
def test_a_compiled_run_does_not_depend_on_its_sampler(sampler):
    def run(**settings):
        shape = {"num_envs": 3, "max_decorrelation_steps": 9, "wait_reset": True, "total_steps": 144}
        data = small_data("Pendulum-v1", env_kwargs={"max_episode_steps": 21}, **shape, **settings)
        return fit(small_ppo(compiled=True, recurrent=8, normalize_observations=True), data)

    assert are_identical(run(), run(sampler=sampler, num_workers=2))


def test_one_half_steps_while_the_policy_acts_for_the_other(tmp_path):
    class Meeting(Adjustable):
        """Its first step ends only once the policy has acted for both halves."""

        def step(self, action):
            (tmp_path / f"stepping-{self._label}").touch()
            while len(list(tmp_path.glob("stepping-*"))) < 2:
                time.sleep(0.01)
            return super().step(action)

    sizes = []

    class Watching(torch.nn.Flatten):
        def __init__(self, space):
            super().__init__()

        def forward(self, observations):
            sizes.append(len(observations))
            return observations

    data = SamplerDataModule(Meeting, sampler="alternating", total_steps=8, worker_timeout=5)
    assert fit(DQNModule(encoder=Watching), data).env_steps == 8
    assert sizes[-8:] == [1] * 8  # It acts in this process, for one half at a time.


def test_an_error_in_a_batched_samplers_env_names_its_worker():
    data = small_data(Faulty, env_kwargs={"fault": "raise", "at_step": 20}, sampler="batched", num_workers=1)
    with pytest.raises(WorkerError, match=r"(?s)Worker 0 \(envs 0 to 1\) failed.*go_wrong"):
        fit(None, data)
    assert not leftovers()


def dying(at_step, **settings):
    fuse = Path("fuse").absolute()
    fuse.touch()
    return small_data(Adjustable, env_kwargs={"length": 50, "fuse": fuse, "at_step": at_step}, **settings)


@pytest.mark.parametrize(
    ("sampler", "at_step", "is_async"),
    [("parallel", 7, True), ("batched", 7, False), ("alternating", 9, False)],
    ids=["parallel", "within a collection", "at its first step"],
)
def test_a_restarted_workers_episodes_are_cut_and_no_transition_crosses(sampler, at_step, is_async, notices):
    data = dying(at_step, sampler=sampler, num_workers=2, worker_restarts=1, rollout_steps=4, warmup_steps=0)
    callbacks = [keep := KeepReplay(), Transfer(step=8, args=[2.0]), *[AsyncThrottle()] * is_async]
    module = fit(DQNModule(n_step=3, gamma=1.0), data, *callbacks)
    assert len(keep.replay) == module.env_steps >= 64
    assert sum("SIGKILL" in notice and "1 of 1" in notice for notice in notices) == 1
    batch, _ = keep.replay.sample(5000, np.random.default_rng(0))
    (label, _, step), (next_label, _, next_step) = batch["observation",][0].T, batch["next_observation",][0].T
    assert len(set(label)) == 3 and (label == next_label).all() and set(next_step - step) == {1, 2, 3}
    # A parallel worker loses its whole collection, and the others only the step.
    assert set(next_step[batch["truncated",][0]]) == {4 if sampler == "parallel" else at_step - 1}
    replacement = label == min(set(label) - set(label[batch["truncated",][0]]), key=list(label).count)
    assert (batch["reward",][0] == 2 * (next_step - step))[replacement].all()  # It got the Transfer too.
    assert not leftovers()


def test_restarts_are_bounded():
    class Kill(Callback):
        def on_train_batch_end(self, *_):
            workers()[0].send_signal(signal.SIGKILL)

    module = small_ppo()
    with pytest.raises(WorkerError, match=r"(?s)SIGKILL.*restarted 1 times.*worker_restarts"):
        fit(module, small_data(num_workers=1, worker_restarts=1, total_steps=999), Kill())
    assert module.env_steps == 64 and not leftovers()


@pytest.mark.parametrize(
    "env",
    [
        Adjustable,
        lambda: VectorWrapper(SyncVectorEnv([lambda: Adjustable(99)] * 2)),
        lambda: AsyncVectorEnv([lambda: Adjustable(99)] * 2, context="fork"),
    ],
    ids=["single", "wrapped vector", "vector of processes"],
)
def test_transfers_reach_every_env_at_their_steps_and_again_on_resuming(env):
    def run(total_steps, ckpt_path=None):
        transfers = Transfer(step=96, kwargs={"pay": 3}), Transfer(step=40, args=[2])
        callbacks = *transfers, Evaluation(episodes=1, max_episode_steps=1), Snapshot(dirpath="run")
        data, logger = small_data(env, total_steps=total_steps, steps_per_epoch=32), MemoryLogger()
        trainer(seen := Batches(), *callbacks, logger=logger).fit(small_ppo(), data, ckpt_path=ckpt_path)
        return [batch["reward"].unique().item() for batch in seen.batches], logger.series("eval/return")

    assert run(128) == ([1, 1, 2, 3], {32: 1, 64: 2, 96: 2, 128: 3})
    assert run(160, "run/last.ckpt") == ([3], {160: 3})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "trasnfer"}, "no method 'trasnfer'. Did you mean 'transfer'"),
        ({"args": [1, 2]}, "not take"),
    ],
)
def test_a_transfer_that_would_fail_is_refused_before_training(settings, message):
    with pytest.raises(ValueError, match=message):
        fit(module := small_ppo(), small_data(Adjustable), Transfer(step=32, **settings))
    assert module.env_steps == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": "alternate"}, "Did you mean 'alternating'"),
        ({"sampler": "alternating", "num_workers": 1}, "worker for each half"),
        ({"sampler": "alternating", "num_envs": 1}, "at least 2 envs"),
        ({"sampler": "parallel", "sampler_device": "cpu"}, "use sampler='batched'"),
        ({"sampler": "batched", "sampler_device": "gpu"}, "such as 'cpu' or 'cuda:1'"),
        ({"sampler": "batched", "sampler_device": "cuda:99"}, "cannot act on cuda:99"),
        ({"sampler": "serial", "worker_restarts": 2}, "no workers"),
    ],
)
def test_a_bad_sampler_setting_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        fit(None, small_data(**settings))


@pytest.mark.xdist_group("ray")
@needs_ray
class TestRay:
    """On one real local Ray, which is already running when the runs start, as a cluster would be."""

    @pytest.fixture(scope="class")
    @staticmethod
    def ray():
        with ray_cluster.cluster(2) as (ray, _):
            yield ray
        assert eventually(lambda: not leftovers(), 20)

    def test_it_has_no_dashboard_and_uses_only_loopback(self, ray):
        family = psutil.Process().children(recursive=True)
        commands = " ".join(word for member in family for word in member.cmdline())
        assert "gcs_server" in commands and "dashboard.py" not in commands
        assert all(member.environ().get("RAY_USAGE_STATS_ENABLED", "0") == "0" for member in family)
        ends = [
            end for member in family for each in member.net_connections() for end in (each.laddr, each.raddr)
        ]
        assert (
            {"127.0.0.1"} <= {end.ip.removeprefix("::ffff:") for end in ends if end} <= {"127.0.0.1", "::1"}
        )

    def test_the_sampler_contract(self, ray):
        require_the_contract(lambda job: RaySampler(job, ray, 2), ahead=2)

    def test_a_lost_actor_is_replaced(self, ray, notices):
        class Kill(Callback):
            def on_train_batch_end(self, trainer, module, *_):
                if module.env_steps == 32:
                    family = psutil.Process().children(recursive=True)
                    next(each for each in family if "ray::_Relay" in " ".join(each.cmdline()[:1])).kill()

        data = small_data(Adjustable, env_kwargs={"length": 99}, sampler="ray", total_steps=96)
        assert fit(None, data, Kill(), seen := Batches()).env_steps == 96
        assert sorted(seen.batches[1]["observation"][0, :, 2].tolist()) == [0, 16]
        assert "2 workers" in notices[0] and "was lost" in notices[1] and ray.is_initialized()

    def test_muzero_searches_in_actors_while_it_learns(self, ray):
        subject = Subject("MuZeroModule")
        assert (
            fit(subject.module(), subject.data(sampler="ray", num_workers=1), AsyncThrottle()).updates == 13
        )

    def test_actors_wrap_their_envs(self, ray):
        wrappers = [{"gymnasium.wrappers.ClipReward": {"max_reward": 0.5}}]
        fit(None, small_data(wrappers=wrappers, sampler="ray", num_workers=1), seen := Batches())
        assert (seen.batches[0]["reward"] == 0.5).all()

    def test_an_error_fails_the_run(self, ray):
        data = small_data(Faulty, env_kwargs={"fault": "raise"}, sampler="ray", num_workers=1)
        with pytest.raises(WorkerError, match=r"(?s)Worker 0 .* failed.*the simulator broke.*go_wrong"):
            fit(None, data)

    def test_a_cluster_with_no_free_cpu_is_reported(self, ray, monkeypatch):
        holder = ray.remote(num_cpus=2)(type("Holder", (), {"start": lambda self: None})).remote()
        ray.get(holder.start.remote())
        monkeypatch.setattr(ray_actors, "START_SECONDS", 1)
        with pytest.raises(WorkerError, match="for a free CPU, of the Ray cluster's 2"):
            fit(None, small_data(sampler="ray", num_workers=1, worker_timeout=1))
