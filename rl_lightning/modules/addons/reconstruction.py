"""Addons that train an agent's encoder by decoding its features."""

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core.declarations import setting
from rl_lightning.modules.addons.augmentation import ViewSettings
from rl_lightning.modules.addons.encoding import EncoderAddon
from rl_lightning.nn import Posterior, default_decoder, gaussian_kl, masked_mean
from rl_lightning.training.addon import AddonHost

_HIDDEN_SIZES = (128,)


class Autoencoder(EncoderAddon):
    """The encoder also learns to reconstruct the observation (Yarats et al. 2021, arXiv:1910.01741)."""

    coef: float = setting(1.0, "the weight of an observation's summed squared error.", low=0)
    latent_coef: float = setting(1e-4, "the weight of half the squared norm of its features.", low=0)
    channels: int = setting(16, "of the decoder's last convolution.", low=2, until="built")

    def attach(self, module: AddonHost) -> None:
        super().attach(module)
        self.decoder = default_decoder(self.encoder, self.encoder.size, _HIDDEN_SIZES, self.channels)

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        code = self.encoder.trainable_features(batch["observation"])
        loss = self.decoder.loss(code, batch["observation"]) + 0.5 * self.latent_coef * code.square().sum(-1)
        return {"reconstruction": self.coef * masked_mean(loss, batch["valid"])}


class TwoViewVAE(ViewSettings, EncoderAddon):
    """The encoder is a VAE's, and its first features must not tell two augmented views of a picture apart.

    The agent reads the posterior's mean. Give it a narrow linear encoder, such as a `LatentEncoder`.
    """

    tied: int | None = setting(
        None, "how many features the views must agree on. None is three quarters of them."
    )
    tie_coef: float = setting(
        1.0, "the weight of the KL between the views' posteriors there, averaged over both directions.", low=0
    )
    kl_coef: float = setting(0.1, "the weight of the KL from the prior.", low=0)
    coef: float = setting(
        1.0, "the weight of the whole loss, whose other part is each view's summed squared error.", low=0
    )
    channels: int = setting(16, "of the decoder's last convolution.", low=2, until="built")
    shift = 0
    color = 0.3

    def check_settings(self) -> None:
        super().check_settings()
        if self.is_attached:
            self._require_room_for_tied()

    def attach(self, module: AddonHost) -> None:
        super().attach(module)
        self._require_room_for_tied()
        self.posterior = Posterior(self.encoder.size)
        self.decoder = default_decoder(self.encoder, self.encoder.size, _HIDDEN_SIZES, self.channels)

    def _require_room_for_tied(self) -> None:
        if (self.tied or 0) > (size := self.encoder.size):
            raise ValueError(f"tied={self.tied} is more than the encoder's {size} features. Lower it.")

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        tied = self.tied or max(3 * self.encoder.size // 4, 1)
        errors, divergences, posteriors = [], [], []
        for _ in range(2):
            view = self.views(self.encoder.layout, batch["observation"])
            latent, log_std, divergence = self.posterior(mean := self.encoder.trainable_features(view))
            errors.append(self.decoder.loss(latent, view))
            divergences.append(self.kl_coef * divergence.sum(-1))
            posteriors.append((mean[..., :tied], log_std[..., :tied]))
        ties = [
            self.tie_coef * gaussian_kl(*one, *other).sum(-1) for one, other in (posteriors, posteriors[::-1])
        ]
        parts = {"reconstruction": errors, "prior": divergences, "tie": ties}
        return {
            name: self.coef * masked_mean(torch.add(*pair) / 2, batch["valid"])
            for name, pair in parts.items()
        }
