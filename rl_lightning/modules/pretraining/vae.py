"""The variational autoencoder (Kingma and Welling 2014, arXiv:1312.6114)."""

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core.declarations import setting
from rl_lightning.modules.pretraining.base import PICTURED, REWARD_SETTINGS, PretrainingModule
from rl_lightning.nn import ObservationEncoder, Posterior, Spec, default_decoder, films


class VAEModule(PretrainingModule):
    """The encoder's features are the posterior's mean."""

    kl_coef: float = setting(
        0.1, "the weight of the KL from the prior, against an observation's summed squared error.", low=0
    )
    omits = REWARD_SETTINGS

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
