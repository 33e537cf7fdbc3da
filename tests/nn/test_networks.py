import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn, tensor
from torch.testing import assert_close

from rl_lightning.core.spaces import Layout
from rl_lightning.nn.critics import QHead
from rl_lightning.nn.encoders import ConvEncoder
from rl_lightning.nn.heads import ActionHead
from rl_lightning.nn.recurrent import LSTMCore
from tests.support.losses import set_linear


def test_dueling_adds_centred_advantages_to_the_states_value():
    head = QHead(1, [], options=2, dueling=True)
    set_linear(head.per_action, [[1.0], [3.0]], [0.0, 0.0])
    set_linear(head.per_state, [[0.0]], [10.0])
    assert head.values(tensor([[2.0]])).tolist() == [[8, 12]]


@pytest.mark.parametrize("shape", [(10, 10, 4), (3, 9, 24), (3, 64, 64), (1, 41, 39)])
def test_the_default_cnn_sees_every_pixel(shape):
    images = torch.rand(8, *shape, requires_grad=True)
    ConvEncoder(shape)(images).sum().backward()
    assert images.grad.abs().sum(0).min() > 0


def test_samples_follow_the_distribution():
    head = ActionHead(Layout(spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))]), "action"))
    head.log_stds[0].data.fill_(math.log(2))
    outputs = tensor([math.log(0.1), math.log(0.2), math.log(0.7), 5.0]).expand(20_000, 4)
    noise = torch.from_numpy(head.draw_noise(np.random.default_rng(0), 20_000)).float()
    action = head(outputs, torch.ones(20_000, 3, dtype=torch.bool)).sample(noise)
    assert (action["0"].bincount() / 20_000).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.01)
    assert [action["1"].mean().item(), action["1"].std().item()] == pytest.approx([5, 2], abs=0.05)


def test_the_lstm_is_torchs_with_a_reset_per_env():
    core, reference = LSTMCore(3, 4), nn.LSTM(3, 4)
    reference.weight_ih_l0, reference.bias_ih_l0 = core.from_input.weight, core.from_input.bias
    reference.weight_hh_l0, reference.bias_hh_l0 = core.from_hidden.weight, nn.Parameter(torch.zeros(16))
    inputs, first = torch.randn(6, 2, 3), torch.zeros(6, 2, dtype=torch.bool)
    first[4, 1] = True
    state = {"hidden": torch.randn(2, 4), "cell": torch.randn(2, 4)}
    ours = core(inputs, first, state)["hidden"]
    expected = reference(inputs, (state["hidden"][None], state["cell"][None]))[0].clone()
    expected[4:, 1] = reference(inputs[4:, 1])[0]
    assert_close(ours, expected)
