"""A VAE that draws object by object, after Attend, Infer, Repeat (Eslami et al. 2016, arXiv:1603.08575)."""

from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core.declarations import setting
from rl_lightning.modules.pretraining.attention import WHERE, Attended, SequentialAttention, Window, infer
from rl_lightning.modules.pretraining.base import PICTURED, REWARD_SETTINGS, PretrainingModule
from rl_lightning.nn import (
    ObservationEncoder,
    Posterior,
    Spec,
    acting_mode,
    categorical_kl,
    films,
    normed_mlp,
    read_observation,
    require_picture,
)


class FoundObjects(NamedTuple):
    """In the order of attention. Those from `number` on are absent, and hold zeros."""

    number: np.ndarray
    masks: np.ndarray
    """`[objects, height, width]`, from 0 to 1."""
    codes: np.ndarray
    """`[objects, 3 + what_size]`: the "where" latent, and then the "what" latent."""


class AttentiveVAEModule(PretrainingModule):
    """Each object has a "where" latent, which makes a mask, and a "what" latent, which is decoded inside it.

    Objects are found one after another, until the next is not worth its KL, and are laid over one learned
    background. It needs one picture of bytes.
    """

    objects: int = setting(2, "the most that a picture can have.", until="built")
    sequential: bool = setting(
        True,
        "attend to one object at a time, and infer how many there are. Otherwise one layer gives the latents "
        "of all, and each is always present, which is quicker.",
        until="built",
    )
    what_size: int = setting(4, 'the size of each "what" latent.', until="built")
    patch_size: int = setting(
        2,
        "an object is read and decoded at this many points a side, which are stretched over its mask.",
        until="built",
    )
    object_size: float = setting(
        0.25, "the usual radius of a mask, as a share of the picture's side.", low=1e-3, high=1
    )
    presence_prior: float = setting(
        0.1, "the prior's chance of one more object, which makes their number geometric.", low=1e-6, high=1
    )
    kl_coef: float = setting(
        0.1, "the weight of the KL from the prior, against a picture's summed squared error.", low=0
    )
    mask_coef: float = setting(1.0, "the weight of the share of the picture that each mask covers.", low=0)
    ramp_updates: int = setting(
        1000,
        "those two weights rise from 0 over this many. Objects that cost from the start may never be drawn.",
        low=0,
    )
    omits = REWARD_SETTINGS

    settings_before = {4: {"sequential": False, "ramp_updates": 0}}  # noqa: RUF012
    ramp: Tensor

    def build_heads(self, spec: Spec, encoder: ObservationEncoder) -> None:
        self.grid = grid = require_picture(self, spec)
        points, size = self.patch_size**2 * grid.channels, self.objects * (WHERE + self.what_size)
        for name in ("attention", "means", "posterior", "patch"):  # An older checkpoint has it built again.
            self._modules.pop(name, None)
        if self.sequential:
            self.attention = SequentialAttention(encoder.size, points, self.what_size, self.sizes)
        else:
            self.means, self.posterior = nn.Linear(encoder.size, size), Posterior(size)
        self.patch = normed_mlp(self.what_size, self.sizes, points, output_gain=0.1)
        self.background = nn.Parameter(torch.zeros(grid.height, grid.width, grid.channels))
        self.register_buffer("ramp", torch.ones(()), persistent=False)

    def learn(self, batch: TensorDict) -> None:
        self.ramp.fill_(min(self.updates / self.ramp_updates, 1) if self.ramp_updates else 1)
        super().learn(batch)
        self.ramp.fill_(1)  # So that the validation losses of all epochs can be compared.

    def find_objects(self, observation: Any) -> FoundObjects:
        """The likeliest objects in one raw observation. For a batch, each array has a leading dimension."""
        spec = self.built_spec().public
        (leaf,), is_batch = read_observation(spec, observation)
        with acting_mode(self):
            frames = torch.tensor(leaf, device=self.device)
            arrays = self._likeliest(frames, self.encoder(spec.observations.nest([frames])))
        return FoundObjects(*(each.cpu().numpy()[slice(None) if is_batch else 0] for each in arrays[:3]))

    def draw(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """`[N, height, width, channels]` pictures, and `[N, objects, height, width]` masks."""
        painted = [self._painted(each) for each in latents.float().split(WHERE + self.what_size, 1)]
        masks, changes = (torch.stack(each, 1) for each in zip(*painted, strict=True))
        return self.background + changes.sum(1).movedim(1, -1), masks

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        """The expectation over the number of objects is exact, so it needs no score-function estimator."""
        unexplained = self._foreground(batch["observation"][0])
        error = expected = unexplained.square().sum((1, 2, 3))
        reach = torch.ones_like(error)  # The chance that there are this many objects or more.
        divergence = area = count = torch.zeros_like(error)
        for each in self.attend(features[0], unexplained, is_random=True):
            if self.sequential:
                divergence = divergence + reach * self._presence_kl(each.presence)
            reach, unexplained, before = reach * each.presence, unexplained - each.change, error
            error = unexplained.square().sum((1, 2, 3))
            expected = expected + reach * (error - before)
            divergence = divergence + reach * each.divergence
            area, count = area + reach * each.mask.mean((1, 2)), count + reach.detach()
        return {
            "observation": expected.mean(),
            "kl": self.ramp * self.kl_coef * divergence.mean(),
            "mask": self.ramp * self.mask_coef * area.mean(),
            "train/objects": count.mean(),
        }

    def attend(self, features: Tensor, foreground: Tensor, is_random: bool) -> list[Attended]:
        if self.sequential:
            return self.attention(features, foreground, self.objects, self._window, self._paint, is_random)
        inferred = infer(self.posterior, self.means(features), is_random)
        return [
            Attended(latents, divergence.sum(-1), torch.ones_like(latents[:, 0]), *self._painted(latents))
            for latents, divergence in zip(*(each.chunk(self.objects, 1) for each in inferred), strict=True)
        ]

    def pictures(self, batch: TensorDict) -> dict[str, Tensor]:
        """Real frames, their reconstructions, and then each object's mask."""
        batch = batch[:, :PICTURED]
        _, masks, _, drawn = self._likeliest(batch["observation"][0], self.encode(batch)[0])
        rows = [drawn, *(mask.unsqueeze(-1).expand_as(drawn) for mask in masks.unbind(1))]
        made = (255 * self.grid.from_maps(row)[None] for row in rows)
        return films("reconstruction", self.encoder.layout, batch["observation"], *made)

    def _likeliest(self, frames: Tensor, features: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The parts of `FoundObjects`, and the pictures that they make."""
        found = self.attend(features, self._foreground(frames), is_random=False)
        latents, _, presence, masks, changes = (torch.stack(each, 1) for each in zip(*found, strict=True))
        is_there = (presence > 0.5).long().cumprod(1).unsqueeze(-1)
        drawn = self.background + (is_there[..., None, None] * changes).sum(1).movedim(1, -1)
        return is_there.sum((1, 2)), is_there.unsqueeze(-1) * masks, is_there * latents, drawn

    def _presence_kl(self, presence: Tensor) -> Tensor:
        chances = torch.stack([presence, 1 - presence], -1).clamp(min=1e-6)
        prior = torch.full_like(presence, self.presence_prior)
        return categorical_kl(chances, torch.stack([prior, 1 - prior], -1).clamp(min=1e-6))

    def _foreground(self, frames: Tensor) -> Tensor:
        return (self.grid.to_maps(frames) / 255 - self.background).movedim(-1, 1).contiguous()

    def _window(self, where: Tensor) -> Window:
        return Window(where, (self.grid.height, self.grid.width), self.object_size, self.patch_size)

    def _paint(self, window: Window, what: Tensor) -> Tensor:
        patch = self.patch(what).float().unflatten(1, (self.patch_size, self.patch_size, -1)).movedim(-1, 1)
        return window.write(patch) - window.mask.unsqueeze(1) * self.background.movedim(-1, 0).contiguous()

    def _painted(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        window = self._window(latents[:, :WHERE])
        return window.mask, self._paint(window, latents[:, WHERE:])
