"""Observations as standardised floats, whatever their space."""

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning.core.spaces import Layout, Tree
from rl_lightning.nn.convolutions import ConvEncoder
from rl_lightning.nn.encoders import is_image
from rl_lightning.nn.layers import Flatten, OneHot
from rl_lightning.nn.normalizers import RunningMoments, SumOverRanks
from rl_lightning.nn.observations import LeafInput

_CLIP = 5.0


class FloatLeaves(nn.Module):
    """Each leaf as `[N, size]` floats: bytes from 0 to 1, and discrete values as one-hot codes."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.parts, self.sizes = nn.ModuleList(), []
        for leaf in layout.leaves:
            is_index = not isinstance(leaf.space, spaces.Box | spaces.MultiBinary)
            self.parts.append(
                nn.Sequential(LeafInput(leaf, False, False), OneHot(leaf.options) if is_index else Flatten())
            )
            self.sizes.append(int(leaf.options.sum()) if is_index else leaf.size)

    def forward(self, observation: Tree) -> list[Tensor]:
        leaves = zip(self.parts, self.layout.leaves, self.layout.unnest(observation), strict=True)
        return [part(values.reshape(-1, *leaf.shape)) for part, leaf, values in leaves]


class Whitener(nn.Module):
    """Standardises every element, of pictures and of one-hot codes too, so that a rare one stands out."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.floats = FloatLeaves(layout)
        self.moments = nn.ModuleList(RunningMoments((size,)) for size in self.floats.sizes)

    def update(self, observation: Tree, valid: Tensor, sum_over_ranks: SumOverRanks) -> None:
        for moments, rows in zip(self.moments, self.floats(observation), strict=True):
            assert isinstance(moments, RunningMoments)
            moments.update(rows, sum_over_ranks, valid.flatten())

    def forward(self, observation: Tree) -> list[Tensor]:
        pairs = zip(self.moments, self.floats(observation), strict=True)
        return [moments(rows).clamp(-_CLIP, _CLIP) for moments, rows in pairs]

    def reader(self) -> "_Reader":
        """A new network from what `forward` gives to `[N, size]` features, with a CNN for each picture."""
        return _Reader(self.floats)


class _Reader(nn.Module):
    def __init__(self, floats: FloatLeaves) -> None:
        super().__init__()
        self.parts = nn.ModuleList(
            nn.Sequential(nn.Unflatten(1, leaf.shape), ConvEncoder(leaf.shape))
            if is_image(leaf)
            else nn.Identity()
            for leaf in floats.layout.leaves
        )
        self.size = self([torch.zeros(1, size) for size in floats.sizes]).shape[1]

    def forward(self, leaves: list[Tensor]) -> Tensor:
        return torch.cat([part(rows) for part, rows in zip(self.parts, leaves, strict=True)], -1)
