"""The bidirectional GAN (Donahue et al. 2017, arXiv:1605.09782)."""

import math
from typing import Any, ClassVar

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core.declarations import setting
from rl_lightning.modules.pretraining.base import PICTURED, REWARD_SETTINGS, PretrainingModule
from rl_lightning.nn import (
    LatentEncoder,
    ObservationEncoder,
    RunningMoments,
    Spec,
    binary_cross_entropy,
    films,
    image_network,
    normed_mlp,
    require_picture,
)

_FRAME_SPREAD, _LARGEST_GAIN = 0.5, 4.0


class BiGANModule(PretrainingModule):
    """A discriminator tells (frame, its code) from (generated frame, its latent). The other two deceive it.

    It needs one picture of bytes.
    """

    input_noise: float = setting(
        0.1,
        "the deviation of the noise on the frames that the discriminator sees, which run from 0 to 1. It "
        "keeps the discriminator from winning outright.",
        low=0,
    )
    standardize: bool = setting(
        True,
        "generate and judge a frame's difference from the mean frame, and standardise the codes of each "
        "minibatch. Where frames are much alike, the players otherwise fight over the background, and all "
        "frames get one code.",
        until="built",
    )
    optimizer_kwargs = setting(None, "its arguments. None gives Adam a short memory, as is usual for GANs.")
    omits = REWARD_SETTINGS
    settings_before: ClassVar = {5: {"standardize": False}}

    def after_settings(self) -> None:
        if self.optimizer_kwargs is None and self.optimizer_factory is torch.optim.Adam:
            self.optimizer_kwargs = {"betas": (0.5, 0.999)}
        super().after_settings()

    def check_settings(self) -> None:
        super().check_settings()
        if self.standardize and self.batch_size < 2:
            raise ValueError("One code cannot be standardised. Raise batch_size, or pass standardize=False.")

    def build_heads(self, spec: Spec, encoder: ObservationEncoder) -> None:
        self.shape = spec.observations.leaves[0].shape
        self.generator = image_network(require_picture(self, spec), encoder.size, self.channels)
        self.frame_moments = RunningMoments(self.shape) if self.standardize else None
        width = self.sizes[0]
        self.discriminator = nn.ModuleDict(
            {
                "frame": LatentEncoder(spec.observation_space, width, self.channels),
                "latent": nn.Linear(encoder.size, width),
                "pair": normed_mlp(3 * width, self.sizes, 1),
            }
        )

    def configure_optimizers(self) -> Any:
        judging = set(self.discriminator.parameters())
        others = [parameter for parameter in self.parameters() if parameter not in judging]
        return [self.optimization.make(self.discriminator.parameters()), self.optimization.make(others)]

    def make_updates(self) -> None:
        judging, deceiving = self.optimizers_for("`discriminator`", "the encoder, `generator` and the addons")
        self.add_update(self.discriminator_losses, judging, self.encode, with_addons=False)
        self.add_update(self.losses, deceiving, self.encode, with_addons=True)

    def learn(self, batch: TensorDict) -> None:
        if self.frame_moments is not None:
            self.frame_moments.update(batch["observation"] / 255, self.ranks.sum, batch["valid"])
        super().learn(batch)

    def encode(self, batch: TensorDict) -> Tensor:
        features = super().encode(batch)
        return _standardized(features) if self.standardize else features

    def codes(self, features: Tensor) -> Tensor:
        """The latents that `generate` takes, for the encoder's `[T, B, size]` features of many frames."""
        if not self.standardize:
            return features
        if features.ndim != 3 or features.shape[:2].numel() < 2:
            raise ValueError(
                "Codes are standardised over frames, so pass the [T, B, size] features of many, and not "
                f"{list(features.shape)}."
            )
        return _standardized(features)

    def mean_frame_and_gain(self) -> tuple[Tensor | float, Tensor | float]:
        """All pixels share one gain, since those that never change have no spread to go by."""
        if self.frame_moments is None:
            return 0.0, 1.0
        spread = self.frame_moments.deviation().square().mean().sqrt()
        return self.frame_moments.mean.float(), (_FRAME_SPREAD / spread).clamp(max=_LARGEST_GAIN)

    def generate(self, latents: Tensor) -> Tensor:
        """Frames from 0 to 1, for `[T, B, size]` latents."""
        mean, gain = self.mean_frame_and_gain()
        outputs = self.generator(latents.flatten(0, 1)).float().view(*latents.shape[:2], *self.shape)
        return mean + outputs / gain

    def judge(self, batch: TensorDict, features: Tensor) -> Tensor:
        """The logits that a pair is real: `[2, N]`, of real pairs and then of generated ones."""
        drawn, parts = torch.randn_like(features), self.discriminator
        frames = torch.cat([batch["observation"] / 255, self.generate(drawn)]).flatten(0, 1)
        mean, gain = self.mean_frame_and_gain()
        frame = parts["frame"]((frames + self.input_noise * torch.randn_like(frames) - mean) * gain)
        latent = parts["latent"](torch.cat([features, drawn]).flatten(0, 1))
        # The product lets it see early on whether the two belong together.
        return parts["pair"](torch.cat([frame, latent, frame * latent], -1)).float().view(2, -1)

    def discriminator_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        return {"discriminator": _verdict_loss(self.judge(batch, features))}

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        return {"generator": _verdict_loss(-self.judge(batch, features))}

    def held_out_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        """An adversarial loss says nothing about quality, so this is the error of reconstruction."""
        error = self.generate(self.encode(batch)) - batch["observation"] / 255
        return {"observation": error.square().mean() * math.prod(self.shape)}

    def pictures(self, batch: TensorDict) -> dict[str, Tensor]:
        """Real frames, their reconstructions, and draws from the prior."""
        features, batch = self.encode(batch)[:, :PICTURED], batch[:, :PICTURED]
        made = (255 * self.generate(latents) for latents in (features, torch.randn_like(features)))
        return films("reconstruction", self.encoder.layout, batch["observation"], *made)


def _standardized(features: Tensor) -> Tensor:
    offsets = features.float() - features.float().mean((0, 1))
    return offsets * (offsets.square().mean((0, 1)) + 1e-8).rsqrt()


def _verdict_loss(logits: Tensor) -> Tensor:
    """Against a verdict of real for the first row, and of generated for the second."""
    signed = torch.stack([logits[0], -logits[1]])
    return binary_cross_entropy(signed, torch.ones_like(signed)).mean(1).sum()
