"""Whole runs whose collections are tensors, and the replay of runs that resume exactly."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch

from rl_lightning import DQNModule, OfflineDataModule, PEARLModule, SACModule, collect
from rl_lightning.callbacks import Snapshot
from rl_lightning.core.devices import CPU
from rl_lightning.data.replay.buffer import Replay
from rl_lightning.data.replay.on_device.buffer import DeviceReplay
from rl_lightning.datamodules import sampler
from rl_lightning.datamodules.replay_plan import ReplayPlan
from rl_lightning.datamodules.replay_stream import ReplayStream
from rl_lightning.datamodules.rollout_stream import RolloutStream
from rl_lightning.envs.tasks import Counter
from tests.support.helpers import Collections, KeepReplay, are_identical, fit, small_data, task_data, trainer
from tests.support.pretend_device import pretend

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def change_plan(patch, **changes):
    plan = sampler.RunPlan
    patch.setattr(sampler, "RunPlan", lambda **given: dataclasses.replace(plan(**given), **changes))


def hand_over_tensors(patch, device=CPU):
    collect, device = RolloutStream.collect, torch.device(device)
    change_plan(patch, env_device=device, has_holes=False)
    reserve = ReplayPlan.reserve
    patch.setattr(ReplayPlan, "reserve", lambda *args, **given: reserve(*args, **given | {"device": device}))
    patch.setattr(
        RolloutStream,
        "collect",
        lambda stream: {key: torch.tensor(rows, device=device) for key, rows in collect(stream).items()},
    )


def dqn(**settings):
    return DQNModule(**{"n_step": 3, "batch_size": 8, "hidden_sizes": [8], "compiled": False} | settings)


def counting(total_steps=64, **settings):
    pace = {"rollout_steps": 4, "warmup_steps": 16, "replay_ratio": 3, "steps_per_epoch": 24}
    return small_data(Counter, env_kwargs={"length": 1000}, total_steps=total_steps, **pace | settings)


@pytest.mark.parametrize(
    ("kind", "envs", "learner"),
    [("cuda", "cuda", "cuda"), ("cuda", "cuda", "cpu"), ("mps", "mps", "mps"), ("cuda", "cpu", "cuda")],
)
def test_a_run_keeps_replay_where_its_envs_are_and_follows_its_seed(kind, envs, learner, monkeypatch):
    def run():
        module = dqn(addons=[Collections()], normalize_observations=True, normalize_rewards=True)
        return fit(module, counting(prioritized=True), keep, accelerator=learner)

    with pretend(kind):
        hand_over_tensors(monkeypatch, envs)
        keep = KeepReplay()
        first, second = run(), run()
        assert keep.replay.storage.device.type == envs and keep.replay.highest_priority() > 0
        assert (len(keep.replay), second.env_steps, second.updates) == (64, 64, 48 * 3 // 8)
        assert are_identical(first, second)


@needs_cuda
def test_on_a_real_gpu_adding_and_sampling_are_cuda_graphs(monkeypatch):
    hand_over_tensors(monkeypatch, "cuda")
    module = SACModule(batch_size=16, hidden_sizes=[8], n_step=2, compiled=True)
    data = small_data("Pendulum-v1", rollout_steps=1, warmup_steps=16, replay_ratio=8, prioritized=True)
    fit(module, data, keep := KeepReplay(), accelerator="cuda", devices=1)
    programs = [program for _, program in (*keep.replay._adding.values(), *keep.replay._sampling.values())]
    assert module.updates == 24 and [program.executable is not None for program in programs] == [True] * 2


def test_it_waits_only_until_it_can_sample(monkeypatch):
    hand_over_tensors(monkeypatch)
    waits, count = [], ReplayStream._count
    monkeypatch.setattr(ReplayStream, "_count", lambda *args: waits.append(args) or count(*args))
    assert fit(dqn(), counting()).env_steps == 64 and len(waits) == 1


def test_a_run_resumes_on_the_other_kind_of_replay_and_its_files_are_a_data_set():
    for number, kind in enumerate([Replay, DeviceReplay, Replay, DeviceReplay], 1):
        with pytest.MonkeyPatch.context() as patch:
            if kind is DeviceReplay:
                hand_over_tensors(patch)
            runner = trainer(keep := KeepReplay(), Snapshot(dirpath="run", replay=True))
            path = "run/last.ckpt" if number > 1 else None
            runner.fit(dqn(), counting(40 * number, prioritized=True), ckpt_path=path)
        assert type(keep.replay) is kind and len(keep.replay) == 40 * number
    batch, _ = keep.replay.sample(5000)
    (label, _, step), (next_label, _, next_step) = batch["observation",][0].T, batch["next_observation",][0].T
    assert len(label.unique()) == 4 * 2 and (label == next_label).all()
    assert (next_step == (step + 3).clamp(max=20)).all()
    fit(dqn(), OfflineDataModule("run", total_steps=4), keep)
    assert len(keep.replay) == 160


def test_a_prefill_goes_to_the_device(monkeypatch):
    collect("drives", env="CartPole-v1", episodes=3)
    fit(dqn(), small_data(prefill="drives", replay_ratio=1), on_host := KeepReplay())
    with pretend("cuda"):
        hand_over_tensors(monkeypatch, "cuda")
        fit(dqn(), small_data(prefill="drives", replay_ratio=1), keep := KeepReplay())
        assert keep.replay.storage.device.type == "cuda" and len(keep.replay) == len(on_host.replay) > 64


def test_what_needs_the_host_stays_there_and_says_so_once(monkeypatch, notices):
    with pretend("cuda"):
        hand_over_tensors(monkeypatch, "cuda")
        module = fit(PEARLModule(hidden_sizes=[8], compiled=False), task_data(), keep := KeepReplay())
    assert type(keep.replay) is Replay and len(keep.replay) == module.env_steps
    assert sum("Replay is on the host for drawing by task" in notice for notice in notices) == 1


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_replay_too_large_for_the_device_is_refused_before_any_step(kind, monkeypatch):
    monkeypatch.setattr("rl_lightning.core.memory.available_bytes", lambda: 2**40)
    with pretend(kind):
        hand_over_tensors(monkeypatch, kind)
        monkeypatch.delattr(RolloutStream, "collect")
        with pytest.raises(ValueError, match=f"replay_capacity=100,000,000 needs .* on {kind}"):
            fit(dqn(), counting(replay_capacity=10**8))


def test_a_run_whose_envs_go_on_gets_the_minibatches_of_one_that_never_stopped(monkeypatch):
    class Watching(DQNModule):
        def learn(self, batch):
            self.seen.append((self.env_steps, batch["observation"].tolist(), batch["discount"].tolist()))
            super().learn(batch)

    def played_back(stream):
        """The same collections for both runs, as envs that keep their state would give."""
        block, steps = real(stream), stream._learner.env_steps
        stream.resumed_envs = True
        return blocks.setdefault(steps, {key: np.copy(rows) for key, rows in block.items()})

    def run(total_steps, folder):
        module = Watching(n_step=3, batch_size=7, hidden_sizes=[8], compiled=False)
        module.seen, path = [], Path(folder, "last.ckpt")
        data = counting(total_steps, replay_capacity=40)
        trainer(Snapshot(dirpath=folder)).fit(module, data, ckpt_path=path if path.exists() else None)
        return module.seen

    blocks, real = {}, RolloutStream.collect
    change_plan(monkeypatch, resumes_exactly=True)
    monkeypatch.setattr(RolloutStream, "collect", played_back)
    unbroken = run(96, "unbroken")
    assert run(48, "stopped") + run(96, "stopped") == unbroken and len(unbroken) == 80 * 3 // 7
