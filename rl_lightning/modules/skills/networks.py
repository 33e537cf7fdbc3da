"""Which skill has led to a state, and how often each skill visits one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.core import checks
from rl_lightning.nn import FloatLeaves, Layout, Posterior, Tree, acting_mode, mlp, symlog, value_of

_MOST_CELLS = 1_000_000
_HISTOGRAM_RATE = 0.01
_EVEN_SHARE = 0.01  # Of a histogram's mass, so that an empty cell's reward is finite.
_LATENTS = 8


class StateVector(nn.Module):
    """Places of the flattened observation, scaled to [-1, 1] where they have bounds, or by `symlog`."""

    dims: Tensor
    has_bounds: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, layout: Layout, dims: Sequence[int] | None) -> None:
        super().__init__()
        self.floats = FloatLeaves(layout)
        bounds = []
        for leaf, size in zip(layout.leaves, self.floats.sizes, strict=True):
            own = [np.broadcast_to(getattr(leaf.space, name, 0), leaf.shape) for name in ("low", "high")]
            is_unit = not leaf.is_box or (leaf.dtype == np.uint8 and own[1].max() == 255)
            bounds.append(np.repeat([[0], [1]], size, 1) if is_unit else np.reshape(own, (2, -1)))
        low, high = np.concatenate(bounds, 1, dtype=np.float64)
        places = list(range(len(low))) if dims is None else dims
        if not isinstance(places, list | tuple) or not places:
            raise ValueError(f"state_dims must be a list of places such as [0, 1], not {dims!r}.")
        if max(places := [checks.count("Each of state_dims", place, 0) for place in places]) >= len(low):
            raise ValueError(
                f"state_dims has {max(places)}, but the observation has only {len(low)} numbers."
            )
        has_bounds = (np.maximum(-low, high) < 1e30)[places]
        low, high = np.where(has_bounds, low[places], -1), np.where(has_bounds, high[places], 1)
        self.size, self.is_bounded = len(places), bool(has_bounds.all())
        self.register_buffer("dims", torch.tensor(places), persistent=False)
        self.register_buffer("has_bounds", torch.tensor(has_bounds), persistent=False)
        for name, values in {
            "centre": (high + low) / 2,
            "radius": np.maximum((high - low) / 2, 1e-6),
        }.items():
            self.register_buffer(name, torch.tensor(values).float(), persistent=False)

    def forward(self, observation: Tree) -> Tensor:
        layout = self.floats.layout
        first = layout.unnest(observation)[0]
        picked = torch.cat(self.floats(observation), -1).index_select(1, self.dims)
        leading = first.shape[: first.dim() - len(layout.leaves[0].shape)]
        scaled = torch.where(self.has_bounds, (picked - self.centre) / self.radius, symlog(picked))
        return scaled.view(*leading, self.size)


class Discriminator(nn.Sequential):
    """Guesses the skill from where a step led. `reader` makes `reader.size` numbers of an observation."""

    def __init__(self, reader: Any, hidden_sizes: Sequence[int], skills: int) -> None:
        super().__init__(reader, mlp(reader.size, hidden_sizes, skills))

    def reward(self, observation: Tree, skill: Tensor) -> Tensor:
        """log q(skill | state) - log p(skill)."""
        with acting_mode(self):
            guess = self(observation).float().log_softmax(-1)
        return value_of(guess, skill) + math.log(guess.shape[-1])

    def losses(self, observation: Tree, skill: Tensor) -> dict[str, Tensor]:
        guess = self(observation).float().log_softmax(-1)
        return {
            "discriminator": -value_of(guess, skill).mean(),
            "train/accuracy": (guess.argmax(-1) == skill).float().mean(),
        }


class Histogram(nn.Module):
    """A moving average of visits to equal cells."""

    visits: Tensor
    strides: Tensor

    def __init__(self, state: StateVector, skills: int, bins: int) -> None:
        super().__init__()
        if not state.is_bounded or math.log(skills) + state.size * math.log(bins) > math.log(_MOST_CELLS):
            raise ValueError(
                f"A histogram needs a few bounded numbers, but the state has {state.size}"
                f"{'' if state.is_bounded else ', some unbounded'}. Pick some by state_dims, or use "
                "density='vae'."
            )
        self._bins, self._cells = bins, bins**state.size
        self.register_buffer("visits", torch.full((skills * self._cells,), 1e-9))
        self.register_buffer("strides", bins ** torch.arange(state.size), persistent=False)

    def forward(self, state: Tensor, skill: Tensor) -> Tensor:
        """The log of each state's density under its skill, relative to an even spread."""
        visits = self.visits.view(-1, self._cells)
        shares = (visits / visits.sum(1, keepdim=True).clamp(min=1e-30)).flatten()
        share = shares.index_select(0, self._cell(state, skill)).view(state.shape[:-1])
        return ((1 - _EVEN_SHARE) * self._cells * share + _EVEN_SHARE).log()

    def fit(self, state: Tensor, skill: Tensor) -> Tensor:
        """Take in a minibatch. Returns its loss, which has no gradient."""
        loss, cell = -self(state, skill).mean(), self._cell(state, skill)
        counts = torch.zeros_like(self.visits).scatter_add(
            0, cell, torch.ones_like(cell, dtype=torch.float32)
        )
        self.visits.lerp_(counts, _HISTOGRAM_RATE)
        return loss

    def _cell(self, state: Tensor, skill: Tensor) -> Tensor:
        bins = ((state + 1) * (self._bins / 2)).long().clamp(0, self._bins - 1)
        return ((bins * self.strides).sum(-1) + skill.argmax(-1) * self._cells).flatten()


class DensityVAE(nn.Module):
    """As `Histogram`, by the lower bound of a VAE whose decoder blurs by the width of one bin."""

    def __init__(self, state: StateVector, skills: int, bins: int, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self._blur = 2 / bins
        self.encoder = mlp(state.size + skills, hidden_sizes, _LATENTS)
        self.posterior = Posterior(_LATENTS)
        self.decoder = mlp(_LATENTS + skills, hidden_sizes, state.size)

    def forward(self, state: Tensor, skill: Tensor) -> Tensor:
        latent, _, divergence = self.posterior(self.encoder(torch.cat([state, skill], -1)).float())
        error = (self.decoder(torch.cat([latent, skill], -1)).float() - state) / self._blur
        return -0.5 * error.square().sum(-1) - divergence.sum(-1)

    def fit(self, state: Tensor, skill: Tensor) -> Tensor:
        return -self(state, skill).mean()
