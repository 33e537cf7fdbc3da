"""The pretend GPU refuses what real ones do. Otherwise the tests that use it would show nothing."""

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer

from tests.support.pretend_device import pretend

each_kind = pytest.mark.parametrize("kind", ["cuda", "mps"])


@each_kind
def test_the_trainer_finds_it_only_inside_the_block(kind):
    usual = Trainer(logger=False).strategy.root_device
    with pretend(kind):
        assert Trainer(logger=False).strategy.root_device == torch.device(kind, 0)
        layer = torch.nn.Linear(2, 1).to(kind)
        layer(torch.ones(2, device=kind)).backward()
        assert layer.weight.grad.device.type == kind and layer.cpu().weight.is_cpu
    assert Trainer(logger=False).strategy.root_device == usual


@each_kind
@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there + torch.ones(2),
        lambda there: torch.cat([torch.ones(2), there]),
        lambda there: torch.stack([there[0], torch.ones(())]),
        lambda there: torch.zeros(()).add_(there[0]),
        lambda there: torch.ones(2)[there.long()],
        lambda there: torch.nn.Linear(2, 1)(there),
        lambda there: there.numpy(),
        lambda there: np.asarray(there[1:].exp()),
    ],
)
def test_host_and_device_do_not_mix(kind, mistake):
    mistake(torch.ones(2))
    with pretend(kind), pytest.raises((RuntimeError, TypeError), match=r"same device|to numpy"):
        mistake(torch.ones(2, device=kind))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there.double(),
        lambda there: there.sum(dtype=torch.float64),
        lambda there: torch.tensor(np.ones(2), device=there.device),
        lambda there: torch.ones(2, dtype=torch.float64).to(there.device),
        lambda there: torch.linalg.eig(there.diag()),
    ],
)
def test_mps_lacks_float64_and_some_operations(mistake):
    with pretend("cuda"):
        mistake(torch.ones(2, device="cuda"))
    with pretend("mps"), pytest.raises((TypeError, NotImplementedError), match="MPS"):
        mistake(torch.ones(2, device="mps"))


@each_kind
def test_it_draws_from_a_generator_of_its_own(kind):
    def draw():
        return torch.nn.functional.dropout(torch.rand(20, device=kind)).tolist()

    host = torch.get_rng_state()
    with pretend(kind):
        state, first = getattr(torch, kind).get_rng_state(), draw()
        assert draw() != first
        getattr(torch, kind).set_rng_state(state)
        assert draw() == first
    with pretend(kind):
        assert draw() != first
    assert torch.equal(torch.get_rng_state(), host)
