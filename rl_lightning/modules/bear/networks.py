"""A model of the actions that a data set takes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rl_lightning.nn import mlp

_KL_COEF = 0.5
_DRAWN_WITHIN = 0.5  # Latents near the prior's centre give the actions that the data is surest of.


class BehaviourVAE(nn.Module):
    """Of flat actions from -1 to 1, given features (Fujimoto et al. 2019, arXiv:1812.02900)."""

    def __init__(self, feature_size: int, action_size: int, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self._latent_size = 2 * action_size
        self.encoder = mlp(feature_size + action_size, hidden_sizes, 2 * self._latent_size)
        self.decoder = mlp(feature_size + self._latent_size, hidden_sizes, action_size)

    def loss(self, features: Tensor, action: Tensor) -> Tensor:
        mean, log_std = self.encoder(torch.cat([features, action], -1)).float().chunk(2, -1)
        log_std = log_std.clamp(-4, 4)
        error = self._decode(features, mean + log_std.exp() * torch.randn_like(mean)).tanh() - action
        divergence = 0.5 * ((2 * log_std).exp() + mean.square() - 1) - log_std
        return error.square().mean(-1) + _KL_COEF * divergence.mean(-1)

    def sample_unsquashed(self, features: Tensor) -> Tensor:
        """An action before its tanh."""
        latent = torch.randn(*features.shape[:-1], self._latent_size, device=features.device)
        return self._decode(features, latent.clamp(-_DRAWN_WITHIN, _DRAWN_WITHIN))

    def _decode(self, features: Tensor, latent: Tensor) -> Tensor:
        return self.decoder(torch.cat([features, latent], -1)).float()
