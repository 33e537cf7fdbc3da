"""Reading and drawing a picture through windows, one object after another."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rl_lightning.nn import LSTMCore, Posterior, normed_mlp

WHERE = 3
"""The size of a "where" latent: row, column and size."""
_LEAST_PRESENCE = 0.1  # A step that is never taken could never learn to be of use.


class Window:
    """A Gaussian mask, over which a patch of points is stretched.

    Args:
        where: `[N, 3]` latents.
        sides: the picture's height and width.
        usual_radius: the mask's where the last latent is 0, as a share of each side.
    """

    def __init__(self, where: Tensor, sides: Sequence[int], usual_radius: float, patch_size: int) -> None:
        radius = usual_radius * (0.5 * where[:, 2:]).exp()
        points = (torch.arange(patch_size, device=where.device) + 0.5) * (3 / patch_size) - 1.5
        profiles, shares = [], []
        for axis, side in enumerate(sides):
            pixels = (torch.arange(side, device=where.device) + 0.5) / side
            offsets = (pixels - where[:, axis, None].sigmoid()) / radius
            profiles.append((-0.5 * offsets.square()).exp())
            nearness = -(offsets.unsqueeze(-1) - points).square() * patch_size**2 / 9
            shares.append((profiles[-1].unsqueeze(-1) * nearness.softmax(-1)).unsqueeze(1))
        self.mask = profiles[0].unsqueeze(-1) * profiles[1].unsqueeze(-2)
        self._rows, self._columns = shares  # `[N, 1, side, points]`: each point's share in each pixel.

    def read(self, picture: Tensor) -> Tensor:
        """`[N, channels, height, width]` to the mean round each point, as `[N, channels, points, points]`."""
        rows, columns = (each / (each.sum(2, keepdim=True) + 1e-6) for each in (self._rows, self._columns))
        return (rows.mT @ picture @ columns).float()

    def write(self, patch: Tensor) -> Tensor:
        """The other way, and faded by the mask."""
        return (self._rows @ patch @ self._columns.mT).float()


class Attended(NamedTuple):
    """One object in each of N pictures."""

    latents: Tensor
    divergence: Tensor
    """Theirs from a standard normal."""
    presence: Tensor
    """The chance that it is there, if all those before it are."""
    mask: Tensor
    change: Tensor
    """What drawing it adds to the picture, as `[N, channels, height, width]`."""


class SequentialAttention(nn.Module):
    """An LSTM says where to look next. A glimpse of what is still unexplained there says what it holds."""

    def __init__(self, features: int, glimpse_size: int, what_size: int, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        width, self._latent_size = hidden_sizes[-1], WHERE + what_size
        self.core = LSTMCore(features + self._latent_size, width)
        self.where, self.where_posterior = nn.Linear(width, WHERE), Posterior(WHERE)
        self.glimpse = normed_mlp(glimpse_size, hidden_sizes)
        self.what, self.what_posterior = nn.Linear(width, what_size), Posterior(what_size)
        self.presence = nn.Linear(2 * width, 1)

    def forward(
        self,
        features: Tensor,
        unexplained: Tensor,
        steps: int,
        window_at: Callable[[Tensor], Window],
        paint: Callable[[Window, Tensor], Tensor],
        is_random: bool,
    ) -> list[Attended]:
        """`unexplained` is the picture less its background, and `paint` gives an object's `change`."""
        state, found = self.core.initial_state(len(features)), []
        latents = features.new_zeros(len(features), self._latent_size)
        never = torch.zeros(1, len(features), dtype=torch.bool, device=features.device)
        for _ in range(steps):
            inputs = torch.cat([features, latents], -1).unsqueeze(0)
            state = {name: part[0] for name, part in self.core(inputs, never, state).items()}
            where, where_kl = infer(self.where_posterior, self.where(state["hidden"]), is_random)
            window = window_at(where)
            glimpse = self.glimpse(window.read(unexplained.detach()).flatten(1))
            what, what_kl = infer(self.what_posterior, self.what(glimpse), is_random)
            logit = self.presence(torch.cat([state["hidden"], glimpse], -1)).float().squeeze(-1)
            presence = _LEAST_PRESENCE + (1 - _LEAST_PRESENCE) * logit.sigmoid()
            latents, change = torch.cat([where, what], -1), paint(window, what)
            found.append(Attended(latents, where_kl.sum(-1) + what_kl.sum(-1), presence, window.mask, change))
            unexplained = unexplained - change
        return found


def infer(posterior: Posterior, mean: Tensor, is_random: bool) -> tuple[Tensor, Tensor]:
    """A draw or else the mean, and each element's KL, which only a draw has."""
    mean = mean.float()
    if not is_random:
        return mean, torch.zeros_like(mean)
    latent, _, divergence = posterior(mean)
    return latent, divergence
