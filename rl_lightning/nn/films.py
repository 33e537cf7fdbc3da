"""Observations and a model's pictures of them, as the films that modules log."""

import torch
from torch import Tensor

from rl_lightning.core.spaces import Layout, Tree
from rl_lightning.nn.maps import Grid, is_grid


def films(name: str, layout: Layout, *rows: Tree) -> dict[str, Tensor]:
    """One per part that is a grid, from rows of `[frames, columns]` observations, on the first's scale."""
    return {
        "-".join([name, *leaf.key]): _film(Grid(leaf.shape), torch.stack([row.float() for row in parts]))
        for leaf, *parts in zip(layout.leaves, *map(layout.unnest, rows), strict=True)
        if is_grid(leaf)
    }


def _film(grid: Grid, values: Tensor) -> Tensor:
    low, high = values[0].min(), values[0].max()
    maps = grid.to_maps(((values - low) / (high - low).clamp(min=1e-8)).clamp(0, 1).flatten(0, 2))
    maps = maps[..., -3:] if grid.colours == 3 else maps.mean(-1, keepdim=True).expand(-1, -1, -1, 3)
    framed = torch.nn.functional.pad(maps, (0, 0, 1, 1, 1, 1), value=0.5).unflatten(0, values.shape[:3])
    return (255 * framed.permute(1, 0, 3, 2, 4, 5).flatten(3, 4).flatten(1, 2)).round().byte()
