"""The variational autoencoder (Kingma and Welling 2014, arXiv:1312.6114)."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks
from rl_lightning.core.specs import Spec
from rl_lightning.modules.pretraining.base import PICTURED, PretrainingModule
from rl_lightning.nn.decoders import default_decoder
from rl_lightning.nn.films import films
from rl_lightning.nn.latents import Posterior
from rl_lightning.nn.observations import ObservationEncoder


class VAEModule(PretrainingModule):
    """The encoder's features are the posterior's mean. It takes the arguments of `PretrainingModule` too.

    Args:
        kl_coef: the weight of the KL from the prior, against an observation's summed squared error.
    """

    def __init__(self, *, kl_coef: float = 0.1, **settings: Any) -> None:
        super().__init__(**settings)
        self.kl_coef = self.changeable("kl_coef", kl_coef, checks.number, 0)

    def build_heads(self, spec: Spec, encoder: ObservationEncoder) -> None:
        self.posterior = Posterior(encoder.size)
        self.decoder = default_decoder(encoder, encoder.size, self.sizes, self.channels)

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        latent, _, divergence = self.posterior(features)
        return {
            "observation": self.decoder.loss(latent, batch["observation"]).mean(),
            "kl": self.kl_coef * divergence.sum(-1).mean(),
        }

    def pictures(self, batch: TensorDict) -> dict[str, Tensor]:
        """Real frames, their reconstructions, and draws from the prior."""
        features = self.encode(batch := batch[:, :PICTURED])
        made = map(self.decoder, (features, torch.randn_like(features)))
        return films("reconstruction", self.encoder.layout, batch["observation"], *made)
