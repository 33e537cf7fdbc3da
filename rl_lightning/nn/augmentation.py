"""Random views of the pictures in an observation."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rl_lightning.core.spaces import Layout, Leaf, Tree
from rl_lightning.nn.encoders import is_image
from rl_lightning.nn.functional.augmentations import cut_out, jitter_colors, shift_and_crop
from rl_lightning.nn.maps import Grid


class Views(NamedTuple):
    """The first four fields are the arguments of `Augmentation`."""

    shift: int = 0
    crop: float = 1.0
    cutout: float = 0.0
    color: float = 0.0
    probability: float = 1.0
    """That a column is changed at all."""

    def require_pictures(self, owner: object, layout: Layout) -> None:
        pictures = [leaf for leaf in layout.leaves if is_image(leaf)]
        if not pictures or (self.color and not any(leaf.dtype == "uint8" for leaf in pictures)):
            raise ValueError(
                f"{type(owner).__name__} changes pictures{' of bytes' * bool(self.color)}, but the env has "
                f"{layout.space}. Leave it out, or observe pixels."
            )

    def __call__(self, layout: Layout, observation: Tree) -> Tree:
        """Of `[T, B]` observations. All rows of a column change alike."""
        parts = zip(layout.leaves, layout.unnest(observation), strict=True)
        return layout.nest([self._view(leaf, values) if is_image(leaf) else values for leaf, values in parts])

    def _view(self, leaf: Leaf, values: Tensor) -> Tensor:
        grid, (steps, columns) = Grid(leaf.shape), values.shape[:2]

        def draws(*shape: int) -> Tensor:
            return (
                torch.rand(columns, math.prod(shape), device=values.device).repeat(steps, 1).view(-1, *shape)
            )

        maps = plain = grid.to_maps(values.flatten(0, 1))
        if self.shift or self.crop < 1:
            maps = shift_and_crop(maps, draws(4), self.shift, self.crop)
        if self.color and values.dtype == torch.uint8:
            maps = jitter_colors(maps, draws(2, grid.colours), self.color)
        if self.cutout:
            maps = cut_out(maps, draws(2), self.cutout)
        if self.probability < 1:
            maps = torch.where(draws(1, 1, 1) < self.probability, maps, plain)
        return grid.from_maps(maps).reshape(values.shape)
