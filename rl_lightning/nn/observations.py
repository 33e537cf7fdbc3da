"""From stored observations to features."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rl_lightning.core.policy import acting_mode
from rl_lightning.core.spaces import Layout, Leaf, Tree
from rl_lightning.nn.encoders import DefaultEncoder, has_channels_first
from rl_lightning.nn.normalizers import RunningMoments, SumOverRanks

EncoderFactory = Callable[[Space], nn.Module]


class LeafInput(nn.Module):
    """One leaf as an encoder gets it: bytes in [0, 1], other numbers as floats, and indices from 0."""

    start: Tensor

    def __init__(self, leaf: Leaf, normalize: bool, is_for_our_encoder: bool) -> None:
        super().__init__()
        space = leaf.space
        self.is_index = not (leaf.is_box or leaf.is_binary)
        self.is_bytes = isinstance(space, spaces.Box) and leaf.dtype == np.uint8 and space.high.max() == 255
        self._moves_channels = is_for_our_encoder and has_channels_first(leaf)
        self.moments = RunningMoments(leaf.shape) if normalize and leaf.is_box and not self.is_bytes else None
        if self.is_index:
            self.register_buffer("start", torch.tensor(leaf.start), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        if self.is_index:
            return values - self.start
        if self.is_bytes:
            if self._moves_channels:  # `ConvEncoder` would, but on floats, which are four times the size.
                values = values.contiguous(memory_format=torch.channels_last)
            return values / 255
        # A copy, since an encoder may work in place on what it is given.
        return values.to(torch.float32, copy=True) if self.moments is None else self.moments(values.float())


class ObservationEncoder(nn.Module):
    """Raw observations `[*leading, *shape]` to features `[*leading, size]`, by any encoder."""

    stops_gradient = False
    """Set by an addon that is to train it alone, through `trainable_features`."""

    def __init__(self, layout: Layout, factory: EncoderFactory | None, normalize: bool) -> None:
        super().__init__()
        self.layout, self.factory, self.normalizes = layout, factory, normalize
        self.is_frozen = False
        self.inputs: Any = nn.ModuleList(
            LeafInput(leaf, normalize, factory is None) for leaf in layout.leaves
        )
        self.network = (factory or DefaultEncoder)(layout.space)
        if not isinstance(self.network, nn.Module):
            raise TypeError(f"encoder must return an nn.Module, not a {type(self.network).__name__}.")
        self.input_size = sum(leaf.size for leaf in layout.leaves)
        self.size = self._measure()

    def freeze(self) -> "ObservationEncoder":
        """Its weights, its statistics and those of BatchNorm stay as they are, and dropout is off."""
        self.is_frozen = True
        return self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "ObservationEncoder":
        return super().train(mode and not self.is_frozen)

    def forward(self, observation: Tree) -> Tensor:
        features = self.trainable_features(observation)
        return features.detach() if self.stops_gradient else features

    def trainable_features(self, observation: Tree) -> Tensor:
        values = self.layout.unnest(observation)
        leading = values[0].shape[: values[0].dim() - len(self.layout.leaves[0].shape)]
        return self._encode(values, math.prod(leading)).reshape(*leading, self.size)

    def update_statistics(self, observation: Tree, valid: Tensor, sum_over_ranks: SumOverRanks) -> None:
        for leaf_input, values in zip(self.inputs, self.layout.unnest(observation), strict=True):
            if isinstance(leaf_input.moments, RunningMoments) and not self.is_frozen:
                leaf_input.moments.update(values, sum_over_ranks, valid)

    def _encode(self, values: list[Tensor], rows: int) -> Tensor:
        prepared = [
            leaf_input(value.reshape((rows, *leaf.shape)))
            for leaf, leaf_input, value in zip(self.layout.leaves, self.inputs, values, strict=True)
        ]
        return self.network(self.layout.assemble(prepared))

    def _measure(self) -> int:
        rows = 3
        blanks = [
            torch.from_numpy(np.full((rows, *leaf.shape), leaf.start, leaf.observation_dtype))
            for leaf in self.layout.leaves
        ]
        try:
            with acting_mode(self):
                features = self._encode(blanks, rows)
        except Exception as error:
            raise ValueError(
                f"The encoder failed on a batch of {rows} observations from {self.layout.space}: {error}"
            ) from error
        if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != rows:
            got = f"shape {list(features.shape)}" if isinstance(features, Tensor) else type(features).__name__
            raise ValueError(
                f"The encoder must map {rows} observations to [{rows}, features], but gave {got}."
            )
        return features.shape[1]
