"""The path to a device other than the CPU. The tests that need CUDA skip without it."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from rl_lightning import load
from rl_lightning.callbacks import AsyncThrottle, Evaluation, Snapshot
from rl_lightning.compiler import recording
from rl_lightning.core import devices
from rl_lightning.updates.update import Update
from tests.helpers import are_identical, fit, tensors
from tests.test_contract import MODULES, Subject, Watch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("name", ["PPOModule", "R2D1Module", "SACModule"])
def test_a_run_is_the_same_when_host_and_device_share_no_memory(name, monkeypatch):
    subject = Subject(name)
    shared = fit(subject.module(compiled=True), subject.data())
    monkeypatch.setattr(devices, "shares_memory", lambda device: False)
    assert are_identical(fit(subject.module(compiled=True), subject.data()), shared)


@pytest.mark.parametrize("name", MODULES)
def test_an_update_reads_no_value_and_keeps_to_its_device(name):
    """On the meta device, tensors have no values to wait for, and cannot be mixed with the CPU's."""

    class Moved(Subject(name).module_class):
        def add_update(self, losses, optimizer):
            def keeping(batch):
                examples[losses] = batch.clone(), self._source, self._replay_loop
                return losses(batch)

            return super().add_update(keeping, optimizer)

    examples, subject = {}, Subject(name)
    module = fit(Moved(hidden_sizes=[8], normalize_observations=True, **subject.settings), subject.data())
    assert examples
    module.to("meta")
    for losses, (batch, module._source, loop) in examples.items():
        if loop is not None:  # It made this on the module's device of the time.
            loop._priorities = loop._priorities.to("meta")
        update = Update(losses, torch.optim.SGD(module.parameters()), module, max_grad_norm=1.0)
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
        torch.cuda.manual_seed(0)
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
        layer,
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
