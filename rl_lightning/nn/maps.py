"""Networks on feature maps, which are `[N, height, width, channels]`: the quicker layout on a CPU."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from gymnasium import Space
from torch import Tensor, nn

from rl_lightning.core.spaces import Leaf
from rl_lightning.nn.layers import normed


def is_grid(leaf: Leaf) -> bool:
    """Whether it can be read as a picture or a board, however small."""
    return (leaf.is_box or leaf.is_binary) and 2 <= len(leaf.shape) <= 4


class Grid:
    """Between maps and observations that are HW, CHW, HWC, or a stack of either of those."""

    def __init__(self, shape: Sequence[int]) -> None:
        self._shape = tuple(shape)
        self._is_last = len(shape) > 2 and shape[-1] < shape[-3]
        self.height, self.width = shape[-3:-1] if self._is_last else shape[-2:]
        self.colours = shape[-1] if self._is_last else shape[-3] if len(shape) > 2 else 1
        self.channels = math.prod(shape) // (self.height * self.width)

    def to_maps(self, values: Tensor) -> Tensor:
        count, colours = values.shape[0], self.colours if self._is_last else 1
        parts = values.reshape(count, self.channels // colours, self.height, self.width, colours)
        return parts.movedim(1, 3).flatten(3).contiguous()

    def from_maps(self, maps: Tensor) -> Tensor:
        parts = maps.unflatten(3, (-1, self.colours if self._is_last else 1))
        return parts.movedim(3, 1).reshape(maps.shape[0], *self._shape)

    def levels(self, channels: int, longest_side: int) -> list[tuple[int, int, int]]:
        """The shapes of maps from this grid's own, halved until they are no longer than `longest_side`.

        The first halving gives `channels`, and each later one doubles that.
        """
        shapes = [(self.height, self.width, self.channels)]
        while max(shapes[-1][:2]) > longest_side:
            height, width = (-(-side // 2) for side in shapes[-1][:2])
            shapes.append((height, width, channels << len(shapes) - 1))
        return shapes


class Conv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def shrinking(levels: Sequence[tuple[int, int, int]]) -> nn.Sequential:
    """From the first of `Grid.levels` to the last."""
    return nn.Sequential(
        *(
            normed(Conv(inputs, outputs, (4 - height % 2, 4 - width % 2), stride=2, padding=1, bias=False))
            for (height, width, inputs), (*_, outputs) in pairwise(levels)
        )
    )


class Doubling(nn.Module):
    """A transposed convolution of size 4 and stride 2, written as a plain one, which has a native kernel."""

    def __init__(self, inputs: int, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self._shape = shape
        self.phases = Conv(inputs, 4 * shape[2], 2, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        height, width, channels = self._shape
        phases = self.phases(maps).unflatten(3, (2, 2 * channels)).transpose(2, 3)
        whole = phases.reshape(maps.shape[0], 2 * phases.shape[1], -1, channels)
        return whole[:, 1 : height + 1, 1 : width + 1]


def growing(levels: Sequence[tuple[int, int, int]]) -> nn.Sequential:
    """From the last of `Grid.levels` to the first, which is left linear."""
    layers: list[nn.Module] = []
    for shape, (*_, inputs) in reversed(list(pairwise(levels))):
        layers += [Doubling(inputs, shape), nn.LayerNorm(shape[2], eps=1e-3), nn.SiLU()]
    if layers:  # Large first errors would hold Adam's steps down for a thousand updates.
        with torch.no_grad():
            for parameter in layers[-3].parameters():
                parameter.mul_(0.1)
    return nn.Sequential(*layers[:-2])


class MapEncoder(nn.Module):
    """One grid to flattened maps of `shape`, which have `channels` channels and sides of at most 8."""

    def __init__(self, space: Space, channels: int) -> None:
        super().__init__()
        self.grid = Grid(space.shape or ())
        self.levels = [(*level[:2], min(level[2], channels)) for level in self.grid.levels(channels // 2, 8)]
        self.levels[0] = (*self.levels[0][:2], self.grid.channels)
        self.shape = (*self.levels[-1][:2], channels)
        self.layers = shrinking(self.levels).append(normed(Conv(self.levels[-1][2], channels, 3, padding=1)))

    def forward(self, values: Tensor) -> Tensor:
        return self.layers(self.grid.to_maps(values)).flatten(1)


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        first, second = (Conv(channels, channels, 3, padding=1, bias=False) for _ in range(2))
        self.change = nn.Sequential(normed(first), second)
        self.norm = nn.LayerNorm(channels, eps=1e-3)

    def forward(self, maps: Tensor) -> Tensor:
        return self.norm(maps + self.change(maps))
