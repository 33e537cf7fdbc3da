"""The path to a device other than the CPU. Most tests use a pretend one. The others skip without CUDA."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from rl_lightning import (
    Augmentation,
    DurationDiscount,
    LatentEncoder,
    PPOModule,
    SACModule,
    StateInference,
    export,
    load,
)
from rl_lightning.callbacks import AsyncThrottle, Evaluation, Snapshot
from rl_lightning.compiler import recording
from rl_lightning.core import devices
from rl_lightning.training.updates.update import Update
from tests.support.envs import AnySpaces, in_threes
from tests.support.helpers import (
    MemoryLogger,
    Watch,
    are_identical,
    fit,
    small_data,
    small_ppo,
    tensors,
    trainer,
)
from tests.support.losses import PICTURE
from tests.support.modules import ADDONS, LOOPS, MODULES, Subject
from tests.support.pretend_device import pretend

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
each_kind = pytest.mark.parametrize("kind", ["cuda", "mps"])
NORMALISED = {"normalize_observations": True, "normalize_rewards": True}


def fit_on(kind, module, data, *callbacks, **flags):
    with pretend(kind) as gpu:
        fit(module, data, *callbacks, accelerator="auto", **flags)
    assert gpu.used and module.updates > 0
    return module


@pytest.mark.parametrize(
    ("kind", "name"), [*(("mps", name) for name in MODULES), *(("cuda", name) for name in LOOPS)]
)
def test_every_module_trains(kind, name):
    """In a module's own code, MPS refuses all that CUDA does, and more."""
    subject = Subject(name)
    fit_on(kind, subject.module(**NORMALISED), subject.data(total_steps=24), logger=MemoryLogger())


@each_kind
def test_the_normalised_hopper_example_trains_and_is_told_of_the_cpu(kind, notices):
    module = PPOModule(learning_rate="linear:3e-4:0", n_epochs=1, **NORMALISED)
    fit_on(
        kind,
        module,
        small_data("Hopper-v5"),
        Evaluation(episodes=1, max_episode_steps=5),
        Snapshot(dirpath="hopper"),
    )
    assert are_identical(load("hopper/last.ckpt"), module)
    assert any('accelerator="cpu") is faster' in each for each in notices)


@pytest.mark.parametrize("term", ADDONS)
def test_addons_for_pictures_train_on_mps(term):
    module = small_ppo(encoder=LatentEncoder, addons=[Augmentation(color=0.2), ADDONS[term]()])
    fit_on("mps", module, small_data(lambda: AnySpaces(PICTURE), rollout_steps=4, total_steps=24))


@pytest.mark.parametrize(
    ("addon", "env"),
    [(DurationDiscount, in_threes), (lambda: StateInference(classes=3), "rl_lightning/Opponent-v0")],
)
def test_addons_that_read_info_train_on_mps(addon, env):
    fit_on("mps", small_ppo(addons=[addon()]), small_data(env, total_steps=32))


@each_kind
@pytest.mark.parametrize(
    ("name", "sampler"), [("DQNModule", "serial"), ("PPOModule", "parallel"), ("PreQNModule", "batched")]
)
def test_a_run_that_draws_nothing_on_the_device_is_the_same_as_on_the_cpu(kind, name, sampler):
    def parts():
        data = subject.data(total_steps=32, sampler=sampler, num_workers=int(sampler != "serial"))
        return subject.module(**NORMALISED), data

    subject = Subject(name)
    assert_close(tensors(fit_on(kind, *parts())), tensors(fit(*parts())))


@each_kind
def test_a_checkpoint_goes_from_one_device_to_another(kind):
    callbacks = Evaluation(episodes=1, max_episode_steps=5), Snapshot(dirpath="run")
    module = fit_on(kind, small_ppo(**NORMALISED), small_data("Pendulum-v1", total_steps=32), *callbacks)
    assert are_identical(load("run/last.ckpt"), module)
    data = small_data("Pendulum-v1", total_steps=64)
    trainer(Snapshot(dirpath="cpu")).fit(small_ppo(**NORMALISED), data, ckpt_path="run/last.ckpt")
    module, observation = load("cpu/last.ckpt"), np.float32([0.6, 0.8, 1])
    action = module.predict(observation)[0]
    with pretend(kind):
        assert module.to(kind).predict(observation)[0] == action
        data, resumed = small_data("Pendulum-v1", total_steps=96), small_ppo(**NORMALISED)
        trainer(accelerator="auto").fit(resumed, data, ckpt_path="cpu/last.ckpt")
        (scores,) = trainer(Evaluation(episodes=1, max_episode_steps=5), accelerator="auto").test(
            resumed, data, verbose=False
        )
    assert resumed.policy.encoder.inputs[0].moments.count == 96 and scores["eval/return"] < 0


def test_a_float64_tensor_of_the_users_is_named_on_mps():
    (module := small_ppo()).register_buffer("scale", torch.ones(2, dtype=torch.float64))
    with pytest.raises(ValueError, match=r"float64 tensor scale .* accelerator='cpu'"):
        fit_on("mps", module, small_data())


def test_a_module_on_mps_is_exported():
    module, observation = fit(small_ppo(**NORMALISED), small_data("Pendulum-v1")), torch.ones(1, 3)
    with pretend("mps"):
        export(module.to("mps"), "policy.pt2")
    action = torch.export.load("policy.pt2").module()(observation)
    assert_close(action.numpy(), module.predict(observation)[0])


@pytest.mark.parametrize(
    ("module", "env", "accelerator", "is_advised"),
    [
        (PPOModule, "CartPole-v1", "auto", True),
        (PPOModule, "CartPole-v1", "cpu", False),
        (lambda: SACModule(hidden_sizes=[8]), "Pendulum-v1", "auto", True),
        (lambda: SACModule(hidden_sizes=[512, 512]), "Pendulum-v1", "auto", False),
        (lambda: SACModule(hidden_sizes=[64, 64], batch_size=4096), "Pendulum-v1", "auto", False),
        (small_ppo, lambda: AnySpaces(PICTURE), "auto", False),
    ],
)
def test_a_run_too_small_for_the_gpu_is_told_so(module, env, accelerator, is_advised, notices):
    with pretend("mps"):
        fit(module(), small_data(env, total_steps=2, rollout_steps=1), accelerator=accelerator)
    assert sum('accelerator="cpu") is faster' in each for each in notices) == is_advised


@pytest.mark.parametrize("name", ["PPOModule", "R2D1Module", "SACModule"])
@pytest.mark.usefixtures("no_kernels")
def test_a_run_is_the_same_when_host_and_device_share_no_memory(name, monkeypatch):
    subject = Subject(name)
    shared = fit(subject.module(compiled=True), subject.data(total_steps=48))
    monkeypatch.setattr(devices, "shares_memory", lambda device: False)
    assert are_identical(fit(subject.module(compiled=True), subject.data(total_steps=48)), shared)


@pytest.mark.parametrize("name", MODULES)
def test_an_update_reads_no_value_and_keeps_to_its_device(name):
    """On the meta device, tensors have no values to wait for, and cannot be mixed with the CPU's."""

    class Moved(Subject(name).module_class):
        def _make_update(self, losses, optimizer):
            def keeping(batch):
                examples[losses] = batch.clone(), self._run
                return losses(batch)

            return super()._make_update(keeping, optimizer)

    examples, subject = {}, Subject(name)
    module = fit(
        Moved(hidden_sizes=[8], normalize_observations=True, **subject.settings), subject.data(total_steps=32)
    )
    assert examples
    module.to("meta")
    for losses, (batch, module._run) in examples.items():
        if subject.uses_replay:  # The loop made this on the module's device of the time.
            module._run.loop._priorities = module._run.loop._priorities.to("meta")
        update = Update(losses, torch.optim.SGD(module.parameters()), max_grad_norm=1.0)
        update.load(batch.to("meta"))
        update.step(np.arange(batch.shape[1]))
        assert update._gradient.is_meta


def test_a_cpu_tensor_bars_a_graph_since_its_value_would_be_frozen():
    scale, weight = torch.ones(()), torch.ones(2, device="meta")
    assert "not on the META" in recording.record(lambda: weight.mul_(scale), weight.device).obstacle


@needs_cuda
@pytest.mark.parametrize("name", MODULES)
def test_cuda_graphs_agree_with_eager_updates(name, notices):
    def run(compiled, *callbacks):
        module = subject.module(
            compiled=compiled, learning_rate="linear:1e-3:0", optimizer_kwargs={"eps": 1e-5}
        )
        return fit(module, subject.data(total_steps=160), *callbacks, accelerator="gpu", devices=1)

    subject, watch = Subject(name), Watch()
    assert_close(tensors(run(True, watch)), tensors(run(False)), atol=1e-4, rtol=1e-4)
    assert watch.is_compiled, notices


@needs_cuda
def test_a_cuda_update_never_waits_for_the_gpu():
    layer = torch.nn.Linear(3, 1).cuda()
    update = Update(
        lambda batch: {"loss": layer(batch["x"]).square().mean()},
        torch.optim.Adam(layer.parameters()),
        compiled=True,
    )
    update.load(TensorDict({"x": torch.randn(1, 8, 3), "valid": torch.ones(1, 8, dtype=bool)}, [1, 8]).cuda())
    for _ in range(5):
        update.step(np.arange(4))
    torch.cuda.set_sync_debug_mode("error")
    try:
        update.step(np.arange(4, 8))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert update.is_compiled


@needs_cuda
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("sampler", ["batched", "alternating"])
def test_acting_on_a_gpu(sampler, is_async):
    subject = Subject("R2D1Module")
    callbacks = Evaluation(episodes=1), Snapshot(dirpath="run", replay=True), *[AsyncThrottle()] * is_async
    module = fit(
        subject.module(compiled=True), subject.data(sampler=sampler), *callbacks, accelerator="gpu", devices=1
    )
    assert module.updates > 0 and are_identical(load("run/last.ckpt"), module)
