"""Addons that train an agent's encoder by decoding its features."""

from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.settings import BUILT
from rl_lightning.modules.addons.encoding import EncoderAddon
from rl_lightning.modules.addons.views import changeable_views, follow_views
from rl_lightning.nn.decoders import default_decoder
from rl_lightning.nn.functional.losses import gaussian_kl
from rl_lightning.nn.functional.masked import masked_mean
from rl_lightning.nn.latents import Posterior

if TYPE_CHECKING:
    from rl_lightning.training.module import RLModule

_HIDDEN_SIZES = (128,)


class Autoencoder(EncoderAddon):
    """The encoder also learns to reconstruct the observation (Yarats et al. 2021, arXiv:1910.01741).

    Args:
        coef: the weight of an observation's summed squared error.
        latent_coef: the weight of half the squared norm of its features.
        channels: of the decoder's last convolution.
        stop_gradient: only this trains the encoder, and no loss of the agent's does.
    """

    def __init__(
        self,
        *,
        coef: float = 1.0,
        latent_coef: float = 1e-4,
        channels: Count = 16,
        stop_gradient: bool = False,
    ) -> None:
        super().__init__(stop_gradient)
        self.coef = self.changeable("coef", coef, checks.number, 0)
        self.latent_coef = self.changeable("latent_coef", latent_coef, checks.number, 0)
        self.channels = self.changeable("channels", channels, checks.count, 2, until=BUILT)

    def attach(self, module: "RLModule") -> None:
        super().attach(module)
        self.decoder = default_decoder(self.encoder, self.encoder.size, _HIDDEN_SIZES, self.channels)

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        code = self.encoder.trainable_features(batch["observation"])
        loss = self.decoder.loss(code, batch["observation"]) + 0.5 * self.latent_coef * code.square().sum(-1)
        return {"reconstruction": self.coef * masked_mean(loss, batch["valid"])}


class TwoViewVAE(EncoderAddon):
    """The encoder is a VAE's, and its first features must not tell two augmented views of a picture apart.

    The agent reads the posterior's mean. Give it a narrow linear encoder, such as a `LatentEncoder`.

    Args:
        tied: how many features the views must agree on. None is three quarters of them.
        tie_coef: the weight of the KL between the views' posteriors there, averaged over both directions.
        kl_coef: the weight of the KL from the prior.
        coef: the weight of the whole loss, whose other part is each view's summed squared error.
        shift: as in `Augmentation`.
        crop: as in `Augmentation`.
        cutout: as in `Augmentation`.
        color: as in `Augmentation`.
        channels: of the decoder's last convolution.
        stop_gradient: only this trains the encoder, and no loss of the agent's does.
    """

    def __init__(
        self,
        *,
        tied: Count | None = None,
        tie_coef: float = 1.0,
        kl_coef: float = 0.1,
        coef: float = 1.0,
        shift: Count = 0,
        crop: float = 1.0,
        cutout: float = 0.0,
        color: float = 0.3,
        channels: Count = 16,
        stop_gradient: bool = False,
    ) -> None:
        super().__init__(stop_gradient)
        self.tied = self.changeable("tied", tied, checks.optional_count)
        self.tie_coef = self.changeable("tie_coef", tie_coef, checks.number, 0)
        self.kl_coef = self.changeable("kl_coef", kl_coef, checks.number, 0)
        self.coef = self.changeable("coef", coef, checks.number, 0)
        self.views = changeable_views(self, shift=shift, crop=crop, cutout=cutout, color=color)
        self.channels = self.changeable("channels", channels, checks.count, 2, until=BUILT)

    def attach(self, module: "RLModule") -> None:
        super().attach(module)
        size = self.encoder.size
        self.views.require_pictures(self, self.encoder.layout)
        self._settle_tied()
        self.posterior = Posterior(size)
        self.decoder = default_decoder(self.encoder, size, _HIDDEN_SIZES, self.channels)

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        follow_views(self, name, self.encoder.layout if self.is_attached else None)
        if name == "tied" and self.is_attached:
            with self.writing_attributes(TwoViewVAE):
                self._settle_tied()

    def _settle_tied(self) -> None:
        size = self.encoder.size
        self.tied = self.tied or max(3 * size // 4, 1)
        if self.tied > size:
            raise ValueError(f"tied={self.tied} is more than the encoder's {size} features. Lower it.")

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        errors, divergences, posteriors = [], [], []
        for _ in range(2):
            view = self.views(self.encoder.layout, batch["observation"])
            latent, log_std, divergence = self.posterior(mean := self.encoder.trainable_features(view))
            errors.append(self.decoder.loss(latent, view))
            divergences.append(self.kl_coef * divergence.sum(-1))
            posteriors.append((mean[..., : self.tied], log_std[..., : self.tied]))
        ties = [
            self.tie_coef * gaussian_kl(*one, *other).sum(-1) for one, other in (posteriors, posteriors[::-1])
        ]
        parts = {"reconstruction": errors, "prior": divergences, "tie": ties}
        return {
            name: self.coef * masked_mean(torch.add(*pair) / 2, batch["valid"])
            for name, pair in parts.items()
        }
