import torch
from torch import nn, tensor
from torch.testing import assert_close

from rl_lightning.nn.atoms import move_atoms, widened
from rl_lightning.nn.functional.values import overshoot


def test_overshoot_by_hand():
    atoms = tensor([-1.0, 0, 1])
    certain, even = tensor([[0.0, 0, 1]]), torch.full((1, 3), 1 / 3)
    assert_close(overshoot(torch.full((1, 3), -4.0), even, tensor([0.0]), -1, 1), tensor([3.0, 0]))
    # 0.2 + 0.9 is 0.1 beyond, at two thirds more than an even share, over a horizon of 10.
    assert_close(overshoot(0.2 + 0.9 * atoms[None], certain, tensor([0.9]), -1, 1), tensor([0, 2 / 3]))
    assert_close(overshoot(0.2 + 0.9 * atoms[None], even, tensor([0.9]), -1, 1), torch.zeros(2))


def test_widening_by_hand():
    assert widened(-1, 1, -1, 3) == (-1, 4) and widened(0, 2, -2, 1) == (-3, 2)
    layer = nn.Linear(1, 4)
    layer.weight.data, layer.bias.data = tensor([[9.0], [3], [6], [12]]), torch.zeros(4)
    move_atoms(layer, tensor([0.0, 1, 2]), tensor([0.0, 2, 4]), start=1)
    assert_close(layer.weight.flatten(), tensor([9.0, 4, 10, 10]))
    assert layer.bias.tolist() == [0, 0, 0, -5]
