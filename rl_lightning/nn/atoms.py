"""Widens the range of a distribution over evenly spaced returns, keeping what has been learned."""

import torch
from torch import Tensor, nn

UPDATES_BETWEEN_LOOKS = 16
_HEADROOM = 0.25  # Of the new range, so that widening is rare.
_FADE = 5.0  # How far the logits of atoms beyond the old range start below that of its end.


def widened(low: float, high: float, lowest: float, highest: float) -> tuple[float, float]:
    """A range that covers `lowest` and `highest` with room to spare. An end that did already stays."""
    room = _HEADROOM * (max(high, highest) - min(low, lowest))
    return lowest - room if lowest < low else low, highest + room if highest > high else high


@torch.no_grad()
def move_atoms(layer: nn.Linear, old: Tensor, new: Tensor, start: int = 0) -> None:
    """Each new atom gets the mean logit of the old ones around it.

    Args:
        layer: its outputs from `start` on are sets of logits, each with one for every atom.
    """
    within = new.clamp(old[0], old[-1])
    shares = (1 - (within[:, None] - old).abs() / (new[1] - new[0])).clamp(min=0)
    shares /= shares.sum(1, keepdim=True)
    weight, bias = (each[start:].unflatten(0, (-1, len(old))) for each in (layer.weight, layer.bias))
    weight.copy_(shares @ weight)
    bias.copy_(bias @ shares.T - _FADE * (within != new))
