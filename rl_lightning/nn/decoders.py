"""From features back to observations, and the encoder that mirrors that."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from rl_lightning.core.spaces import Layout, Leaf, Tree
from rl_lightning.nn.encoders import is_image
from rl_lightning.nn.functional.losses import binary_cross_entropy
from rl_lightning.nn.functional.values import symexp, symlog
from rl_lightning.nn.layers import OneHot, normed_mlp
from rl_lightning.nn.maps import Grid, growing, shrinking
from rl_lightning.nn.observations import LeafInput, ObservationEncoder

_SMALLEST_SIDE = 4


class Likelihood(nn.Module):
    """What `[N, size]` outputs say about one leaf.

    Choices and booleans get logits. Other numbers get a mean, under squared error: bytes from 0 to 1, and the
    rest after `symlog`, so that any scale can be learned.
    """

    is_option: Tensor

    def __init__(self, leaf: Leaf, leaf_input: LeafInput) -> None:
        super().__init__()
        self._leaf, self._input = leaf, leaf_input
        self._is_boolean = leaf.is_binary or leaf.dtype == bool
        self.size = leaf.size
        if leaf_input.is_index:
            options = torch.tensor(leaf.options).reshape(-1, 1)
            self.register_buffer("is_option", torch.arange(int(options.max())) < options, persistent=False)
            self.size = self.is_option.numel()

    def loss(self, outputs: Tensor, raw: Tensor) -> Tensor:
        """`[N]`, summed over the leaf's elements."""
        target = self._input(raw).reshape(outputs.shape[0], -1)
        if self._input.is_index:
            return -self._logits(outputs).log_softmax(-1).gather(-1, target.unsqueeze(-1)).sum((1, 2))
        if self._is_boolean:
            return binary_cross_entropy(outputs, target).sum(1)
        error = outputs - (target if self._input.is_bytes else symlog(target))
        return (error * error).sum(1)

    def likeliest(self, outputs: Tensor) -> Tensor:
        """As a batch would hold it."""
        shape = (outputs.shape[0], *self._leaf.shape)
        if self._input.is_index:
            return self._logits(outputs).argmax(-1).reshape(shape) + self._input.start
        values = outputs.reshape(shape)
        if self._is_boolean:
            values = values > 0
        elif self._input.is_bytes:
            values = (255 * values).round().clamp(0, 255)
        elif (moments := self._input.moments) is None:
            values = symexp(values)
        else:
            values = symexp(values) * moments.deviation() + moments.mean
        return values.to(getattr(torch, self._leaf.observation_dtype.name))

    def _logits(self, outputs: Tensor) -> Tensor:
        return torch.where(self.is_option, outputs.unflatten(1, self.is_option.shape), -1e30)


class ObservationDecoder(nn.Module):
    """Features `[*leading, size]` to whatever `encoder` reads.

    Args:
        networks: for each leaf, a function that makes its network from the width of its outputs.
    """

    def __init__(self, encoder: ObservationEncoder, networks: Sequence[Any]) -> None:
        super().__init__()
        self._layout = encoder.layout
        self.likelihoods: Any = nn.ModuleList(map(Likelihood, self._layout.leaves, encoder.inputs))
        self.networks = nn.ModuleList(
            make(likelihood.size) for make, likelihood in zip(networks, self.likelihoods, strict=True)
        )

    def forward(self, features: Tensor) -> Tree:
        """The likeliest observation."""
        parts = zip(self.likelihoods, self._outputs(features), strict=True)
        return self._layout.nest(
            [likelihood.likeliest(outputs).unflatten(0, features.shape[:-1]) for likelihood, outputs in parts]
        )

    def loss(self, features: Tensor, observation: Tree) -> Tensor:
        """With the shape `[*leading]`."""
        raws = (values.flatten(0, features.dim() - 2) for values in self._layout.unnest(observation))
        parts = zip(self.likelihoods, self._outputs(features), raws, strict=True)
        first, *rest = (likelihood.loss(outputs, raw) for likelihood, outputs, raw in parts)
        return sum(rest, first).reshape(features.shape[:-1])

    def _outputs(self, features: Tensor) -> list[Tensor]:
        return [network(features.flatten(0, -2)).float() for network in self.networks]


def default_decoder(
    encoder: ObservationEncoder, inputs: int, hidden_sizes: Sequence[int], channels: int
) -> ObservationDecoder:
    """Convolutions for images, and an MLP for each other part."""

    def maker(leaf: Leaf) -> Any:
        if not is_image(leaf):
            return lambda outputs: normed_mlp(inputs, hidden_sizes, outputs)
        return lambda _: image_network(Grid(leaf.shape), inputs, channels)

    return ObservationDecoder(encoder, [maker(leaf) for leaf in encoder.layout.leaves])


def image_network(grid: Grid, inputs: int, channels: int) -> nn.Sequential:
    """`[N, inputs]` to flattened pictures."""
    levels = grid.levels(channels, _SMALLEST_SIDE)
    return nn.Sequential(nn.Linear(inputs, math.prod(levels[-1])), MapDecoder(grid, levels))


class MapDecoder(nn.Module):
    """Flattened maps of the last of `levels` to a flattened grid."""

    def __init__(self, grid: Grid, levels: Sequence[tuple[int, int, int]]) -> None:
        super().__init__()
        self._grid, self._shape = grid, levels[-1]
        self.layers = growing(levels)

    def forward(self, flat: Tensor) -> Tensor:
        return self._grid.from_maps(self.layers(flat.unflatten(1, self._shape))).flatten(1)


class MirrorEncoder(nn.Module):
    """The mirror of `default_decoder`: halving convolutions for images, and one MLP for all other parts."""

    def __init__(self, space: Space, hidden_sizes: Sequence[int], channels: int) -> None:
        super().__init__()
        leaves = Layout(space, "observation").leaves
        self._images = [(leaf, Grid(leaf.shape)) for leaf in leaves if is_image(leaf)]
        self._others = [leaf for leaf in leaves if not is_image(leaf)]
        self.convolutions = nn.ModuleList(
            shrinking(grid.levels(channels, _SMALLEST_SIDE)) for _, grid in self._images
        )
        self.codes: Any = nn.ModuleList(
            _Symlog(leaf.size) if leaf.is_box or leaf.is_binary else OneHot(leaf.options)
            for leaf in self._others
        )
        sizes: list[Any] = [code.size for code in self.codes]
        self.mlp = normed_mlp(sum(sizes), hidden_sizes) if self._others else None
        maps = sum(math.prod(grid.levels(channels, _SMALLEST_SIDE)[-1]) for _, grid in self._images)
        self.size = maps + (hidden_sizes[-1] if self._others else 0)

    def forward(self, observation: Any) -> Tensor:
        features = [
            layers(grid.to_maps(leaf.pick(observation))).flatten(1)
            for (leaf, grid), layers in zip(self._images, self.convolutions, strict=True)
        ]
        if self.mlp is not None:
            codes = [
                code(leaf.pick(observation)) for leaf, code in zip(self._others, self.codes, strict=True)
            ]
            features.append(self.mlp(torch.cat(codes, -1)))
        return torch.cat(features, -1) if len(features) > 1 else features[0]


class _Symlog(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, values: Tensor) -> Tensor:
        return symlog(values.reshape(values.shape[0], self.size))
