"""Losses per element. The caller takes the masked mean."""

import torch
from torch import Tensor


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip_range: float | Tensor) -> Tensor:
    """PPO's loss (Schulman et al. 2017, arXiv:1707.06347, equation 7, negated)."""
    clipped = ratio.clamp(1 - clip_range, 1 + clip_range)  # type: ignore[arg-type]
    return -torch.minimum(ratio * advantage, clipped * advantage)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(old, new) from log(new / old) at samples of old."""
    return log_ratio.exp() - 1 - log_ratio


def huber(error: Tensor) -> Tensor:
    """Half the square up to a size of 1, and linear beyond."""
    clipped = error.detach().clamp(-1, 1)
    return clipped * (error - 0.5 * clipped)
