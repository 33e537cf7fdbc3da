"""Random changes to `[N, height, width, channels]` pictures. Each takes its draws, uniform from 0 to 1."""

import torch
from torch import Tensor


def shift_and_crop(pictures: Tensor, draws: Tensor, shift: int, crop: float) -> Tensor:
    """A window anywhere in the picture, enlarged to its size, and then moved. Edge pixels fill the gap.

    Args:
        draws: `[N, 4]`.
        shift: the most pixels moved along each axis.
        crop: the window's sides as a share of the picture's.
    """
    count, height, width, channels = pictures.shape
    sources = []
    for side, (place, move) in zip((height, width), (draws[:, :2].T, draws[:, 2:].T), strict=True):
        pixel = torch.arange(side, device=draws.device) + ((2 * shift + 1) * move[:, None]).long() - shift
        within = (pixel.clamp(0, side - 1) + 0.5) * crop + place[:, None] * (side * (1 - crop))
        sources.append(within.long().clamp(max=side - 1))
    rows = torch.arange(count, device=draws.device)[:, None] * height + sources[0]
    places = rows[:, :, None] * width + sources[1][:, None]
    return pictures.reshape(-1, channels).index_select(0, places.flatten()).view(pictures.shape)


def cut_out(pictures: Tensor, draws: Tensor, share: float) -> Tensor:
    """Zeros in a rectangle whose sides are that `share` of the picture's. `draws` is `[N, 2]`."""
    inside = []
    for side, place in zip(pictures.shape[1:3], draws.T, strict=True):
        size = round(share * side)
        offset = torch.arange(side, device=draws.device) - (place[:, None] * (side - size + 1)).long()
        inside.append((offset >= 0) & (offset < size))
    return pictures.masked_fill((inside[0][:, :, None] & inside[1][:, None])[..., None], 0)


def jitter_colors(pictures: Tensor, draws: Tensor, strength: float) -> Tensor:
    """Each colour of bytes gets a contrast of 1 ± `strength`, and is moved by ± `strength` of its range.

    Args:
        draws: `[N, 2, colours]`. The frames of a stack change alike.
    """
    contrast, brightness = (strength * (2 * draws - 1))[:, :, None, None].unbind(1)
    colours = pictures.reshape(len(pictures), -1, 1, draws.shape[-1]).float()
    changed = (1 + contrast) * (colours - 127.5) + 255 * brightness + 128
    return changed.clamp(0, 255).to(pictures.dtype).view(pictures.shape)
