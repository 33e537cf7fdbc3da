"""Narrow codes of observations, and the heads that train them without rewards."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from rl_lightning.core import checks
from rl_lightning.core.spaces import Tree
from rl_lightning.nn.decoders import MirrorEncoder
from rl_lightning.nn.functional.losses import info_nce
from rl_lightning.nn.layers import normed_mlp
from rl_lightning.nn.observations import ObservationEncoder


class LatentEncoder(nn.Module):
    """An `encoder=` that ends in `size` linear outputs. It is the one that the pretraining modules use.

    Args:
        channels: of the first convolution on an image. Each halves the sides and doubles the channels.
        hidden_sizes: the layers of the MLP that reads whatever is no image.
    """

    def __init__(
        self, space: Space, size: int = 64, channels: int = 16, hidden_sizes: Sequence[int] = (128,)
    ) -> None:
        super().__init__()
        self.trunk = MirrorEncoder(
            space, checks.sizes("hidden_sizes", hidden_sizes), checks.count("channels", channels, 2)
        )
        self.code = nn.Linear(self.trunk.size, checks.count("size", size))

    def forward(self, observation: Any) -> Tensor:
        return self.code(self.trunk(observation))


class Posterior(nn.Module):
    """Makes features the mean of a diagonal Gaussian, by giving them a spread."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.spread = normed_mlp(size, (), size, output_gain=0)

    def forward(self, mean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A draw, the log of the deviation, and each element's KL from a standard normal."""
        # It starts narrow, so that the decoder has a reason to read the latent.
        log_std = (self.spread(mean).float() - 2).clamp(-6, 1)
        divergence = 0.5 * ((2 * log_std).exp() + mean.square() - 1) - log_std
        return mean + log_std.exp() * torch.randn_like(log_std), log_std, divergence


class TemporalContrast(nn.Module):
    """ATC's head: a residual predictor, and bilinear logits against a momentum encoder's codes."""

    def __init__(self, encoder: ObservationEncoder, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self.target_encoder = copy.deepcopy(encoder).requires_grad_(False)
        self.predictor = normed_mlp(encoder.size, hidden_sizes, encoder.size)
        self.bilinear = nn.Linear(encoder.size, encoder.size, bias=False)

    def forward(self, features: Tensor, later: Tree) -> dict[str, Tensor]:
        """The loss of telling which of `[1, N]` later observations follows each of as many features."""
        anchors, positives = features[0], self.target_encoder(later)[0]
        logits = self.bilinear(anchors + self.predictor(anchors)) @ positives.T
        loss, is_right = info_nce(logits.float())
        return {"contrast": loss.mean(), "train/accuracy": is_right.float().mean()}
