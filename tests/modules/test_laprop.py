import copy

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from rl_lightning import LaProp
from rl_lightning.training.updates.update import Update


def after(gradients, start=(0.0,), **settings):
    weight = torch.nn.Parameter(torch.tensor(start))
    optimizer = LaProp([weight], **{"lr": 1, "betas": (0.5, 0.5), "clip": None} | settings)
    for gradient in gradients:
        weight.grad = torch.tensor(gradient)
        optimizer.step()
    return weight.tolist(), optimizer.state[weight]


def test_it_scales_each_gradient_before_it_averages():
    # The corrected squares are 25 and 9, so the scaled gradients are 1 and 1/3, and their means 1 and 5/9.
    assert after([[5.0], [1.0]])[0] == pytest.approx([-1 - 5 / 9])


def test_the_rate_rises_from_zero():
    assert after([[1.0]] * 4, warmup_updates=2)[0] == pytest.approx([-(0 + 0.5 + 1 + 1)])


@pytest.mark.parametrize(
    ("start", "gradient", "clipped"),
    [((3.0, 4.0), [6.0, 8.0], [0.9, 1.2]), ((3.0, 4.0), [0.6, 0.8], [0.6, 0.8]), ((0.0,), [1.0], [3e-4])],
)
def test_a_gradient_is_clipped_to_a_share_of_its_weights_norm(start, gradient, clipped):
    state = after([gradient], start, clip=0.3)[1]
    assert (2 * state["square_avg"]).sqrt().tolist() == pytest.approx(clipped)


def test_the_compiled_step_is_the_plain_one_and_hooks_still_run():
    def train(layer, compiled):
        optimizer = LaProp(layer.parameters(), lr=0.1, warmup_updates=3)
        update = Update(
            lambda batch: {"fit": layer(batch["x"]).square().mean()}, optimizer, compiled=compiled
        )
        update.load(batch)
        for _ in range(6):
            update.step()
        assert not compiled or update._step_program.executable is not None
        calls = []
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        update.step()
        assert calls
        return layer.state_dict(), optimizer.state_dict()["state"]

    layer, batch = torch.nn.Linear(3, 2), TensorDict({"x": torch.randn(1, 5, 3)}, [1, 5])
    assert_close(train(copy.deepcopy(layer), True), train(layer, False))


@pytest.mark.parametrize("bad", [{"betas": (0.9, 1)}, {"eps": 0}, {"clip": 0}, {"warmup_updates": -1}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        LaProp([torch.nn.Parameter(torch.ones(1))], **bad)
