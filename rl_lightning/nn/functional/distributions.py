"""Action distributions. Unlike `torch.distributions`, they sample from noise drawn ahead of time.

Each covers K independent components in its last dimension, and sums log-probabilities over them.
"""

import math

import torch
from torch import Tensor

_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
# Finite, so that a forbidden choice adds 0 to the entropy and not 0 times infinity.
_FORBIDDEN = -1e30


class Gaussian:
    """`mean` is `[..., K]` and `log_std` broadcasts to it."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std

    def sample(self, normal_noise: Tensor) -> Tensor:
        return self.mean + self.log_std.exp() * normal_noise

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        distance = (action - self.mean) / self.log_std.exp()
        return (-0.5 * distance.square() - (self.log_std + _LOG_SQRT_TWO_PI)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _LOG_SQRT_TWO_PI)).sum(-1).expand(self.mean.shape[:-1])


class Categorical:
    """`logits` and `allowed` are `[..., K, N]`: K choices among N options each."""

    def __init__(self, logits: Tensor, allowed: Tensor) -> None:
        self.log_probs = torch.where(allowed, logits, _FORBIDDEN).log_softmax(-1)

    def sample(self, gumbel_noise: Tensor) -> Tensor:
        return (self.log_probs + gumbel_noise.reshape(self.log_probs.shape)).argmax(-1)

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_probs.gather(-1, action.unsqueeze(-1)).sum((-2, -1))

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum((-2, -1))


def squashed_gaussian(mean: Tensor, log_std: Tensor, normal_noise: Tensor) -> tuple[Tensor, Tensor]:
    """A draw of tanh(Gaussian) and its log-probability (Haarnoja et al. 2018, arXiv:1801.01290)."""
    raw = mean + log_std.exp() * normal_noise
    # log(1 - tanh(raw)^2), which would be log(0) if written so.
    size = raw.abs()
    log_slope = 2 * (math.log(2) - size - (-2 * size).exp().log1p())
    return raw.tanh(), (-0.5 * normal_noise.square() - _LOG_SQRT_TWO_PI - log_std - log_slope).sum(-1)
