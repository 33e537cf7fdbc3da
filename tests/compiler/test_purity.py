"""What users write without side effects is still compiled."""

import math

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback
from torch import distributions, nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from rl_lightning import PPOModule
from rl_lightning.compiler import toolchain
from tests.support.helpers import fit, small_data, small_ppo, tensors


class CompiledSteps(Callback):
    def __init__(self, change=lambda module: None):
        self.steps, self.change = [], change

    def on_train_batch_end(self, trainer, module, *_):
        self.steps.append(all(update.is_compiled for update in module.active_updates))
        self.change(module)


class Applied(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, rows):
        return self.function(self.layer, rows).flatten(1)


def pairs(rows):
    return rows.view(-1, 2, 2)


ENCODERS = {
    "transformer": lambda: Applied(
        nn.TransformerEncoderLayer(2, 1, 4, batch_first=True), lambda f, x: f(pairs(x))
    ),
    "GRU": lambda: Applied(nn.GRU(2, 3, batch_first=True), lambda f, x: f(pairs(x))[0]),
    "LSTM": lambda: Applied(nn.LSTM(2, 3, batch_first=True), lambda f, x: f(pairs(x))[0]),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 4, 2), nn.GroupNorm(1, 4), nn.GELU(), nn.Flatten()
    ),
    "embedding": lambda: Applied(nn.Embedding(2, 3), lambda f, x: f((x > 0).long())),
    "named layers": lambda: Applied(
        nn.ModuleDict({"a": nn.Linear(4, 2), "b": nn.RMSNorm(4)}),
        lambda f, x: torch.cat([each(x) for each in f.values()], 1),
    ),
    "einsum": lambda: Applied(
        nn.ParameterList([torch.randn(4, 3), torch.randn(3, 2)]),
        lambda f, x: torch.einsum("bi,ij,jk->bk", x, *f),
    ),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 3)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 3)),
}


def penalty(module, batch, outputs):
    seen = batch["observation"].clone().requires_grad_()
    (slope,) = torch.autograd.grad(module.critic(seen).sum(), seen, create_graph=True)
    return slope.square().mean()


def divergence(module, batch, outputs):
    both = distributions.Normal(outputs.value, 1.0), distributions.Normal(0.0, 2.0)
    return distributions.kl_divergence(*both).mean()


TERMS = {
    "gradient penalty": penalty,
    "divergence": divergence,
    "categorical": lambda _, batch, out: (
        distributions.Categorical(logits=out.features * out.value[..., None]).entropy().mean()
    ),
    "all weights": lambda module, *_: sum(
        each.square().sum() for name, each in module.named_parameters() if "bias" not in name
    ),
    "constants": lambda _, batch, out: (
        np.log(2 * np.pi) * math.e * functional.smooth_l1_loss(out.value, batch["reward"])
    ),
    "device and hparams": lambda module, _, out: (
        module.hparams.gamma * out.value.mean() * torch.ones((), device=module.device)
    ),
    "progress": lambda module, _, out: (
        (module.remaining + module.current_epoch + module.global_step) * out.value.mean()
    ),
}


def require_compiled_agrees(make, notices, change=lambda module: None, steps=96):
    runs = []
    for compiled in (False, True):
        torch.manual_seed(0)
        runs.append(fit(make(compiled), small_data(total_steps=steps), watch := CompiledSteps(change)))
    assert_close(*map(tensors, runs), atol=2e-5, rtol=1e-4)
    assert watch.steps[-1], notices
    return watch.steps


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder(name, notices, no_kernels):
    require_compiled_agrees(lambda c: small_ppo(encoder=lambda _: ENCODERS[name](), compiled=c), notices)


@pytest.mark.parametrize("name", TERMS)
def test_a_term_of_the_loss(name, notices, no_kernels):
    class Extended(PPOModule):
        def losses(self, batch, outputs):
            return {**super().losses(batch, outputs), "own": 0.1 * TERMS[name](self, batch, outputs)}

    require_compiled_agrees(lambda compiled: small_ppo(Extended, compiled=compiled), notices)


def test_a_weight_that_a_callback_anneals_stays_compiled_and_is_built_once(notices, monkeypatch):
    def anneal(module):
        module.ent_coef = 0.5 * 0.9**module.global_step

    sources, build = set(), toolchain.build
    monkeypatch.setattr(toolchain, "build", lambda source: sources.add(source) or build(source))
    steps = require_compiled_agrees(
        lambda compiled: small_ppo(n_epochs=25, ent_coef=0.6, learning_rate=1e-5, compiled=compiled),
        notices,
        anneal,
        steps=32 * 10,
    )
    assert all(steps) and not any("eagerly" in notice for notice in notices)
    assert len(sources - {""}) == 3  # Policy, gradient and step.
