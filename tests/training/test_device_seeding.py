"""`seed=` reaches the generator of the device that a process uses, and no other."""

import json
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback

from rl_lightning import OfflineDataModule, VAEModule, collect
from rl_lightning.callbacks import AsyncThrottle, Evaluation, Snapshot
from rl_lightning.core.seeding import seeded_globals
from tests.support.envs import AnySpaces
from tests.support.helpers import (
    MemoryLogger,
    are_identical,
    fit,
    run_script,
    small_data,
    small_ppo,
    tensors,
    trainer,
)
from tests.support.modules import Subject
from tests.support.pretend_device import pretend

each_kind = pytest.mark.parametrize("kind", ["cuda", "mps"])


class NoisyEncoder(torch.nn.Linear):
    """It draws while acting too."""

    def __init__(self, space):
        super().__init__(space.shape[0], 4)

    def forward(self, observation):
        return super().forward(observation + torch.randn_like(observation))


class Draws(Callback):
    def on_train_end(self, trainer, module):
        self.last = torch.rand(4, device=module.device).tolist()


@each_kind
def test_a_seed_repeats_a_run_and_leaves_the_users_stream_alone(kind):
    def run(seed):
        with pretend(kind) as gpu:
            before, draws = gpu.generator().get_state(), Draws()
            module = fit(subject.module(), subject.data(total_steps=24, seed=seed), draws, accelerator="auto")
            assert torch.equal(gpu.generator().get_state(), before)
        return module, draws.last

    subject = Subject("SACModule")
    (first, drawn), (again, _), (_, otherwise) = run(0), run(0), run(1)
    assert are_identical(first, again) and drawn != otherwise


@each_kind
def test_a_resumed_run_repeats_but_does_not_draw_its_first_noise_again(kind):
    class First(Callback):
        def on_train_start(self, trainer, module):
            self.drawn = torch.rand(4, device=module.device).tolist()

    def run(total_steps, *callbacks, ckpt_path=None):
        with pretend(kind):
            data = small_data(total_steps=total_steps)
            trainer(first := First(), *callbacks, accelerator="auto").fit(
                small_ppo(), data, ckpt_path=ckpt_path
            )
        return first.drawn

    at_the_start = run(32, Snapshot(dirpath="run"))
    assert at_the_start != run(64, ckpt_path="run/last.ckpt") == run(64, ckpt_path="run/last.ckpt")


@pytest.mark.parametrize(("kind", "name"), [("cuda", "cuda"), ("cuda", "cuda:0"), ("mps", "mps")])
def test_naming_the_learners_gpu_for_acting_changes_no_draw(kind, name):
    def run(**settings):
        data = small_data(total_steps=32, sampler="batched", num_workers=1, **settings)
        with pretend(kind) as gpu:
            before = gpu.generator().get_state()
            fit(small_ppo(encoder=NoisyEncoder), data, draws := Draws(), accelerator="auto")
            assert torch.equal(gpu.generator().get_state(), before)
        return draws.last

    assert run(sampler_device=name) == run()


@each_kind
def test_a_block_that_fails_puts_the_stream_back(kind):
    with pretend(kind) as gpu:
        before = gpu.generator().get_state()
        with pytest.raises(KeyError), seeded_globals(1, torch.device(kind)):
            raise KeyError(torch.rand(2, device=kind))
        assert torch.equal(gpu.generator().get_state(), before)


@pytest.mark.parametrize(("flags", "used"), [({}, set()), ({"accelerator": "gpu", "devices": [1]}, {1})])
def test_a_run_touches_no_gpu_but_its_own(flags, used):
    with pretend("cuda", count=2) as gpu:
        idle = gpu.generators[0].get_state()
        fit(small_ppo(), small_data(total_steps=32), Evaluation(episodes=1), **flags)
    assert gpu.used == used and torch.equal(gpu.generators[0].get_state(), idle)


@pytest.mark.skipif(sys.platform != "linux", reason="only a forked server inherits the pretend GPU")
@pytest.mark.parametrize(("learner", "is_async"), [("cpu", False), ("cpu", True), ("cuda", False)])
def test_a_gpu_that_acts_is_seeded(learner, is_async):
    class First(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            vars(self).setdefault("log_prob", batch["log_prob"].tolist())

    def run():
        data = small_data(
            total_steps=32,
            sampler="batched",
            num_workers=1,
            sampler_device="cuda:1",
            max_decorrelation_steps=3,
        )
        with pretend("cuda", count=2):
            callbacks = (first := First()), *[AsyncThrottle()] * is_async
            devices = [1] if learner == "cuda" else 1
            fit(small_ppo(encoder=NoisyEncoder), data, *callbacks, accelerator=learner, devices=devices)
        return first.log_prob

    assert run() == run()


def test_an_env_that_draws_on_the_gpu_in_evaluation_does_not_shift_training():
    class Drawing(AnySpaces):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, torch.rand((), device="cuda").item(), *rest

    def run(*callbacks):
        with pretend("cuda"):
            fit(small_ppo(), small_data(AnySpaces), draws := Draws(), *callbacks, accelerator="auto")
        return draws.last

    assert run(Evaluation(env=Drawing, episodes=1)) == run()


def test_validation_and_pictures_repeat_and_do_not_shift_training():
    def data():
        return OfflineDataModule("set", total_steps=4, steps_per_epoch=2, seed=0, validation=0.3)

    def run(**flags):
        with pretend("cuda"):
            module = VAEModule(batch_size=4, latent_size=4, channels=2, hidden_sizes=[8])
            return fit(module, data(), accelerator="auto", **flags)

    def validate():
        with pretend("cuda"):
            return trainer(accelerator="auto").validate(module, data(), verbose=False)[0]["val/loss"]

    collect("set", env="rl_lightning/Dot-v0", env_kwargs={"max_episode_steps": 7}, steps=42, seed=0)
    module = run(logger=MemoryLogger())
    assert list(Path().rglob("*.gif")) and are_identical(tensors(module), run(limit_val_batches=0))
    assert validate() == validate()


@pytest.mark.skipif(sys.platform != "linux", reason="pins ranks")
@pytest.mark.usefixtures("forked")
def test_ranks_draw_apart_and_pool_their_statistics():
    run_script("""
        import json, torch
        from pytorch_lightning import Callback
        from tests.support.helpers import fit, tensors
        from tests.support.pretend_device import pretend
        from tests.support.modules import Subject

        class Report(Callback):
            def on_train_end(self, trainer, module):
                state = {name: each.tolist() for name, each in tensors(module).items()}
                with open(f"{trainer.global_rank}.json", "w") as file:
                    json.dump([str(module.device), torch.rand(4, device=module.device).tolist(), state], file)

        subject = Subject("SACModule")
        with pretend("cuda", count=2):
            torch.manual_seed(0)  # As `seed_everything` does, alike on every rank.
            module = subject.module(normalize_observations=True, normalize_rewards=True)
            fit(module, subject.data(total_steps=48), Report(), accelerator="auto", strategy="ddp")
    """)
    devices, draws, states = zip(
        *(json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1)), strict=True
    )
    assert devices == ("cuda:0", "cuda:1") and draws[0] != draws[1]
    assert states[0] == states[1] and states[0]["reward_normalizer.moments.count"] == 48
