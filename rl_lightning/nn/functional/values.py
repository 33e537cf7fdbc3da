"""Maths on action values and on distributions of returns."""

import math

import torch
from torch import Tensor

_RESCALING_SLOPE = 1e-3


def best_action(values: Tensor, allowed: Tensor) -> Tensor:
    """The index of the highest allowed value, from two `[..., options]`."""
    return torch.where(allowed, values, -math.inf).argmax(-1)


def value_of(values: Tensor, action: Tensor) -> Tensor:
    """From `[..., options]` or `[..., options, atoms]`, the entry of each `[...]` action."""
    dim, trailing = action.dim(), values.shape[action.dim() + 1 :]
    index = action.reshape(*action.shape, *[1] * (values.dim() - dim)).expand(*action.shape, 1, *trailing)
    return values.gather(dim, index).squeeze(dim)


def overshoot(returns: Tensor, probabilities: Tensor, discount: Tensor, low: float, high: float) -> Tensor:
    """How far a minibatch shows that returns go below `low`, and above `high`.

    That is the furthest mean of a target, or if it is more, the bias that clipping leaves in the values: the
    mean that is cut off in one step, summed over the horizon. Probability counts for that only above an even
    share, which is what an untrained network gives to every atom.

    Args:
        returns, probabilities: `[..., atoms]`.
        discount: `[...]`.
    """
    beyond = torch.stack([low - returns, returns - high]).flatten(1, -2)
    probabilities = probabilities.flatten(0, -2)
    cut_off = (beyond.clamp(min=0) * (probabilities - 1 / returns.shape[-1]).clamp(min=0)).sum(-1)
    bias = (cut_off / (1 - discount.flatten()).clamp(min=0.01)).mean(-1)
    return (beyond * probabilities).sum(-1).amax(-1).maximum(bias)


def project(returns: Tensor, probabilities: Tensor, low: float, high: float) -> Tensor:
    """Move a distribution onto evenly spaced atoms (Bellemare et al. 2017, arXiv:1707.06887, equation 7).

    Each return's probability is split between the two atoms around it, by nearness.

    Args:
        returns, probabilities: `[..., atoms]`.
        low, high: the first and the last atom. Returns beyond them count as these.
    """
    last = returns.shape[-1] - 1
    place = ((returns - low) * (last / (high - low))).clamp(0, last)
    below = place.long().clamp(0, last - 1)
    upper_share = probabilities * (place - below)
    lower = torch.zeros_like(probabilities).scatter_add(-1, below, probabilities - upper_share)
    return lower.scatter_add(-1, below + 1, upper_share)


def rescale(value: Tensor) -> Tensor:
    """Shrinks large values, in place of clipping rewards (Pohlen et al. 2018, arXiv:1805.11593)."""
    return value.sign() * ((value.abs() + 1).sqrt() - 1) + _RESCALING_SLOPE * value


def unrescale(value: Tensor) -> Tensor:
    """The inverse of `rescale`, in a form that keeps its digits in float32."""
    shifted = value.abs() + (1 + _RESCALING_SLOPE)
    root = 2 * shifted / (1 + (1 + 4 * _RESCALING_SLOPE * shifted).sqrt())
    return value.sign() * (root.square() - 1)


def symlog(value: Tensor) -> Tensor:
    """A logarithm that keeps the sign, and is the identity near 0 (Hafner et al. 2023, arXiv:2301.04104)."""
    return value.sign() * value.abs().log1p()


def symexp(value: Tensor) -> Tensor:
    return value.sign() * (value.abs().exp() - 1)
