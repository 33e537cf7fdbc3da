"""Encoders chosen from an observation space: each maps N observations to `[N, features]`."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rl_lightning.core.spaces import Layout, Leaf
from rl_lightning.nn.layers import Flatten, OneHot, orthogonal
from rl_lightning.nn.maps import Grid

# Output channels, kernel size and stride. The first is the network of Mnih et al. 2015.
_NATURE_LAYERS = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
_SMALL_LAYERS = [(16, 3, 1), (32, 3, 2)]
_SMALLEST_NATURE_SIDE = 36
_SMALLEST_IMAGE_SIDE = 7


def is_image(leaf: Leaf) -> bool:
    """Three dimensions, two of them large enough to convolve; or bytes in two or four dimensions."""
    is_bytes = leaf.dtype == np.uint8 and len(leaf.shape) in (2, 4)
    if not leaf.is_box or not (len(leaf.shape) == 3 or is_bytes):
        return False
    grid = Grid(leaf.shape)
    return min(grid.height, grid.width) >= _SMALLEST_IMAGE_SIDE


class ConvEncoder(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._grid = Grid(shape)
        channels, height, width = self._grid.channels, self._grid.height, self._grid.width
        is_large = min(height, width) >= _SMALLEST_NATURE_SIDE
        layers: list[nn.Module] = []
        for outputs, kernel, stride in _NATURE_LAYERS if is_large else _SMALL_LAYERS:
            # A stride that does not fit would leave the last rows and columns unseen.
            rows, columns = (((kernel - side) % stride + 1) // 2 for side in (height, width))
            layers += [orthogonal(nn.Conv2d(channels, outputs, kernel, stride, (rows, columns))), nn.ReLU()]
            height, width = (
                (height + 2 * rows - kernel) // stride + 1,
                (width + 2 * columns - kernel) // stride + 1,
            )
            channels = outputs
        dense = orthogonal(nn.Linear(channels * height * width, 512 if is_large else 128))
        self.convolutions = nn.Sequential(*layers)
        self.dense = nn.Sequential(dense, nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:
        # With channels last in memory, a CPU convolves in about 0.6 of the time.
        maps = self.convolutions(self._grid.to_maps(images).permute(0, 3, 1, 2))
        return self.dense(maps.permute(0, 2, 3, 1).flatten(1))


def has_channels_first(leaf: Leaf) -> bool:
    return is_image(leaf) and len(leaf.shape) == 3 and leaf.shape[0] <= leaf.shape[2]


def leaf_encoder(leaf: Leaf) -> nn.Module:
    if is_image(leaf):
        return ConvEncoder(leaf.shape)
    return Flatten() if leaf.is_box or leaf.is_binary else OneHot(leaf.options)


class DefaultEncoder(nn.Module):
    """A CNN per image, one-hot codes for discrete parts and the rest as it is, side by side."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self._leaves = Layout(space, "observation").leaves
        self.parts = nn.ModuleList(map(leaf_encoder, self._leaves))

    def forward(self, observation: Any) -> Tensor:
        features = [part(leaf.pick(observation)) for leaf, part in zip(self._leaves, self.parts, strict=True)]
        return torch.cat(features, dim=-1) if len(features) > 1 else features[0]
