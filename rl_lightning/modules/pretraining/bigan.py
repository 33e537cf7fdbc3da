"""The bidirectional GAN (Donahue et al. 2017, arXiv:1605.09782)."""

import math
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core import checks
from rl_lightning.core.specs import Spec
from rl_lightning.modules.pretraining.base import PICTURED, PretrainingModule
from rl_lightning.nn.decoders import image_network
from rl_lightning.nn.films import films
from rl_lightning.nn.functional.losses import binary_cross_entropy
from rl_lightning.nn.latents import LatentEncoder
from rl_lightning.nn.layers import normed_mlp
from rl_lightning.nn.observations import ObservationEncoder
from rl_lightning.training.requirements import require_picture


class BiGANModule(PretrainingModule):
    """A discriminator tells (frame, its code) from (generated frame, its latent). The other two deceive it.

    It needs one picture of bytes, and takes the arguments of `PretrainingModule` too.

    Args:
        input_noise: the deviation of the noise on the frames that the discriminator sees, which run from 0 to
            1. It keeps the discriminator from winning outright.
        optimizer_kwargs: None gives Adam a short memory, as is usual for GANs.
    """

    def __init__(
        self, *, input_noise: float = 0.1, optimizer_kwargs: dict[str, Any] | None = None, **settings: Any
    ) -> None:
        if optimizer_kwargs is None and "optimizer" not in settings:
            optimizer_kwargs = {"betas": (0.5, 0.999)}
        super().__init__(optimizer_kwargs=optimizer_kwargs, **settings)
        self.input_noise = self.changeable("input_noise", input_noise, checks.number, 0)

    def build_heads(self, spec: Spec, encoder: ObservationEncoder) -> None:
        self.shape = spec.observations.leaves[0].shape
        self.generator = image_network(require_picture(self, spec), encoder.size, self.channels)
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
        self.replay_loop.add_update(self.discriminator_losses, self.encode, judging, is_main=False)
        self.replay_loop.add_update(self.losses, self.encode, deceiving)

    def generate(self, latents: Tensor) -> Tensor:
        """Frames from 0 to 1, for `[T, B, size]` latents."""
        return self.generator(latents.flatten(0, 1)).float().view(*latents.shape[:2], *self.shape)

    def judge(self, batch: TensorDict, features: Tensor) -> Tensor:
        """The logits that a pair is real: `[2, N]`, of real pairs and then of generated ones."""
        drawn, parts = torch.randn_like(features), self.discriminator
        frames = torch.cat([batch["observation"] / 255, self.generate(drawn)]).flatten(0, 1)
        frame = parts["frame"](frames + self.input_noise * torch.randn_like(frames))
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
        features = self.encode(batch := batch[:, :PICTURED])
        made = (255 * self.generate(latents) for latents in (features, torch.randn_like(features)))
        return films("reconstruction", self.encoder.layout, batch["observation"], *made)


def _verdict_loss(logits: Tensor) -> Tensor:
    """Against a verdict of real for the first row, and of generated for the second."""
    signed = torch.stack([logits[0], -logits[1]])
    return binary_cross_entropy(signed, torch.ones_like(signed)).mean(1).sum()
