"""The distributions that Dreamer predicts rewards and values by."""

import torch
from torch import Tensor, nn

from rl_lightning.nn import symexp, symlog

_LARGEST_SYMLOG = 20.0


class ExponentialBins(nn.Module):
    """The logits of `size` numbers that are evenly spaced after `symlog`.

    Targets are split, and means are taken, on the numbers' own scale. On that of `symlog`, a rare large
    reward would count for less than it is worth.
    """

    bins: Tensor
    mirrors: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size, self._half = size, size // 2
        negative = symexp(torch.linspace(-_LARGEST_SYMLOG, _LARGEST_SYMLOG, size)[: self._half])
        bins = torch.cat([negative, torch.zeros(size % 2), -negative.flip(0)])
        self.register_buffer("bins", bins, persistent=False)
        self.register_buffer("mirrors", size - 1 - torch.arange(self._half), persistent=False)

    def forward(self, outputs: Tensor) -> Tensor:
        """The mean, from `[..., size]` to `[...]`."""
        probabilities = outputs.float().softmax(-1)
        # Opposite bins cancel first. The outer ones are so large that a plain sum would be all rounding.
        surplus = probabilities[..., : self._half] - probabilities.index_select(-1, self.mirrors)
        return (surplus * self.bins[: self._half]).sum(-1)

    def loss(self, outputs: Tensor, *targets: Tensor) -> Tensor:
        """For each element, the cross-entropy to the two bins around a target, summed over the targets."""
        target, last = torch.stack(targets, -1).detach(), self._size - 1
        place = (symlog(target) + _LARGEST_SYMLOG) * (last / (2 * _LARGEST_SYMLOG))
        below = place.long().clamp(0, last - 1)
        around = torch.cat([below, below + 1], -1)
        low, high = self.bins.index_select(0, around.flatten()).view(around.shape).chunk(2, -1)
        share = ((target - low) / (high - low)).clamp(0, 1)
        log_probs = outputs.float().log_softmax(-1).gather(-1, around)
        return -(torch.cat([1 - share, share], -1) * log_probs).sum(-1)
