"""A VAE that draws object by object, after Attend, Infer, Repeat (Eslami et al. 2016, arXiv:1603.08575)."""

import math

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core.declarations import setting
from rl_lightning.modules.pretraining.base import PICTURED, REWARD_SETTINGS, PretrainingModule
from rl_lightning.nn import ObservationEncoder, Posterior, Spec, films, normed_mlp, require_picture

_WHERE = 3  # Row, column and size.


class AttentiveVAEModule(PretrainingModule):
    """Each object has a "where" latent, which makes a mask, and a "what" latent, which is decoded inside it.

    Objects are laid over one learned background. It needs one picture of bytes.
    """

    objects: int = setting(2, "how many there are.", until="built")
    what_size: int = setting(4, 'the size of each "what" latent.', until="built")
    patch_size: int = setting(
        2,
        "an object is decoded at this many points a side, which are stretched over its mask.",
        until="built",
    )
    object_size: float = setting(
        0.25, "the usual radius of a mask, as a share of the picture's side.", low=1e-3, high=1
    )
    kl_coef: float = setting(
        0.1, "the weight of the KL from the prior, against a picture's summed squared error.", low=0
    )
    omits = REWARD_SETTINGS

    def build_heads(self, spec: Spec, encoder: ObservationEncoder) -> None:
        self.grid = grid = require_picture(self, spec)
        size = self.objects * (_WHERE + self.what_size)
        self.means, self.posterior = nn.Linear(encoder.size, size), Posterior(size)
        self.patch = normed_mlp(
            self.what_size, self.sizes, self.patch_size**2 * grid.channels, output_gain=0.1
        )
        self.background = nn.Parameter(torch.zeros(grid.height, grid.width, grid.channels))

    def draw(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """`[N, height, width, channels]` pictures, and `[N, objects, height, width]` masks."""
        where, what = latents.float().unflatten(1, (self.objects, -1)).split([_WHERE, self.what_size], -1)
        radius = self.object_size * (0.5 * where[..., 2:]).exp()
        points = (torch.arange(self.patch_size, device=self.device) + 0.5) * (3 / self.patch_size) - 1.5
        windows, stretches = [], []
        for axis, side in enumerate((self.grid.height, self.grid.width)):
            pixels = (torch.arange(side, device=self.device) + 0.5) / side
            offsets = (pixels - where[..., axis, None].sigmoid()) / radius
            windows.append((-0.5 * offsets.square()).exp())
            stretches.append(
                (-(offsets.unsqueeze(-1) - points).square() * self.patch_size**2 / 9).softmax(-1)
            )
        masks = windows[0].unsqueeze(-1) * windows[1].unsqueeze(-2)
        patches = self.patch(what).float().unflatten(-1, (self.patch_size, self.patch_size, -1))
        drawn = torch.einsum("noyi,noijc,noxj->noyxc", stretches[0], patches, stretches[1])
        return self.background + (masks.unsqueeze(-1) * (drawn - self.background)).sum(1), masks

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        latents, _, divergence = self.posterior(self.means(features[0]))
        error = self.draw(latents)[0] - self.grid.to_maps(batch["observation"][0]) / 255
        return {
            "observation": error.square().mean() * math.prod(error.shape[1:]),
            "kl": self.kl_coef * divergence.sum(-1).mean(),
        }

    def pictures(self, batch: TensorDict) -> dict[str, Tensor]:
        """Real frames, their reconstructions, and then each object's mask."""
        drawn, masks = self.draw(self.means(self.encode(batch := batch[:, :PICTURED])[0]))
        rows = [drawn, *(mask.unsqueeze(-1).expand_as(drawn) for mask in masks.unbind(1))]
        made = (255 * self.grid.from_maps(row)[None] for row in rows)
        return films("reconstruction", self.encoder.layout, batch["observation"], *made)
