"""Narrow codes of observations, and the heads that train them without rewards."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from rl_lightning.core import checks
from rl_lightning.core.spaces import Layout, Tree
from rl_lightning.nn.convolutions import default_dense_size
from rl_lightning.nn.decoders import MirrorEncoder
from rl_lightning.nn.encoders import TwoStageEncoder, is_image
from rl_lightning.nn.functional.losses import info_nce
from rl_lightning.nn.functional.masked import masked_mean
from rl_lightning.nn.layers import normed_mlp, orthogonal, target_copy
from rl_lightning.nn.maps import Grid
from rl_lightning.nn.observations import ObservationEncoder


class LatentEncoder(TwoStageEncoder):
    """An `encoder=` that ends in `size` linear outputs. It is the one that the pretraining modules use.

    Args:
        channels: of the first convolution on an image. Each halves the sides and doubles the channels.
        hidden_sizes: the layers of the MLP that reads whatever is no image.
        rectified: end in ReLU, as an agent's dense layer does.
    """

    trunk_layers = ("trunk",)

    def __init__(
        self,
        space: Space,
        size: int = 64,
        channels: int = 16,
        hidden_sizes: Sequence[int] = (128,),
        rectified: bool = False,
    ) -> None:
        super().__init__()
        self.trunk = MirrorEncoder(
            space, checks.sizes("hidden_sizes", hidden_sizes), checks.count("channels", channels, 2)
        )
        self.code = nn.Linear(self.trunk.size, checks.count("size", size))
        self._is_rectified = checks.flag("rectified", rectified)
        if rectified:
            orthogonal(self.code)
        grids = [Grid(leaf.shape) for leaf in Layout(space, "observation").leaves if is_image(leaf)]
        self.arguments_for_agents = {"size": default_dense_size(grids), "rectified": True}

    def trunk_features(self, observation: Any) -> Tensor:
        return self.trunk(observation)

    def dense_features(self, trunk_features: Tensor) -> Tensor:
        code = self.code(trunk_features)
        return code.relu() if self._is_rectified else code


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
    """ATC's head: a residual predictor, and bilinear logits against a momentum encoder's codes.

    Args:
        latent_size: it makes codes of that size from the encoder's trunk. With None, they are its features.
    """

    def __init__(
        self, encoder: ObservationEncoder, hidden_sizes: Sequence[int], latent_size: int | None = None
    ) -> None:
        super().__init__()
        size = latent_size or encoder.size
        self.target_encoder = copy.deepcopy(encoder).requires_grad_(False)
        self.predictor = normed_mlp(size, hidden_sizes, size)
        self.bilinear = nn.Linear(size, size, bias=False)
        self.projection = None if latent_size is None else nn.Linear(encoder.trunk_size, size)
        self.target_projection = None if self.projection is None else target_copy(self.projection)

    def target_networks(self, encoder: ObservationEncoder) -> dict[nn.Module, nn.Module]:
        if self.projection is None or self.target_projection is None:
            return {self.target_encoder: encoder}
        trunks = zip(self.target_encoder.trunk(), encoder.trunk(), strict=True)
        return {
            self.target_projection: self.projection,
            self.target_encoder.inputs: encoder.inputs,
            **dict(trunks),
        }

    def codes(self, encoder: ObservationEncoder, observation: Tree) -> Tensor:
        return _codes(encoder, self.projection, observation)

    def forward(self, features: Tensor, later: Tree, valid: Tensor | None = None) -> dict[str, Tensor]:
        """The loss of telling which of `[1, N]` later observations follows each of as many codes."""
        anchors, positives = features[0], _codes(self.target_encoder, self.target_projection, later)[0]
        logits = self.bilinear(anchors + self.predictor(anchors)) @ positives.T
        is_real = torch.ones_like(logits[0], dtype=torch.bool) if valid is None else valid[0]
        loss, is_right = info_nce(logits.float(), is_real)
        return {
            "contrast": masked_mean(loss, is_real),
            "train/accuracy": masked_mean(is_right.float(), is_real),
        }


def _codes(encoder: ObservationEncoder, projection: nn.Module | None, observation: Tree) -> Tensor:
    if projection is None:
        return encoder.trainable_features(observation)
    return projection(encoder.trunk_features(observation))
