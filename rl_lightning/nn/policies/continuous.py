"""Policies whose actions lie in [-1, 1]: the scale of replay, of the warm-up and of a critic's input."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.policy import Distribution, Policy, State, Step
from rl_lightning.core.spaces import Tree
from rl_lightning.core.specs import Spec
from rl_lightning.nn.functional.distributions import squashed_gaussian
from rl_lightning.nn.heads import FlatActions
from rl_lightning.nn.layers import Activation, mlp
from rl_lightning.nn.observations import ObservationEncoder

_LOG_STD_RANGE = (-20.0, 2.0)


def with_latent(features: Tensor, latent: Tensor | None) -> Tensor:
    return features if latent is None else torch.cat([features, latent], -1)


class BoundedActor(Policy):
    """Encoder and MLP. A subclass says how the MLP's outputs and normal noise make an action."""

    outputs_per_action = 1

    def __init__(
        self,
        spec: Spec,
        encoder: ObservationEncoder,
        hidden_sizes: Sequence[int],
        activation: Activation | None = None,
        latent_size: int = 0,
    ) -> None:
        """A subclass with a `latent_size` appends that many numbers to the features."""
        super().__init__()
        self.encoder = encoder
        self.actions = FlatActions(spec.actions)
        self.mlp = mlp(
            encoder.size + latent_size, hidden_sizes, self.outputs_per_action * self.actions.size, activation
        )

    def forward(self, features: Tensor) -> Tensor:
        """The flat action without exploration."""
        return self.mlp(features)[..., : self.actions.size].float().tanh()

    def explore(self, features: Tensor, normal_noise: Tensor) -> Tensor:
        raise NotImplementedError

    def draw_noise(self, generator: np.random.Generator, steps: int) -> np.ndarray:
        shape = (steps, self.actions.size)
        return np.concatenate([generator.normal(size=shape), generator.uniform(-1, 1, shape)], axis=1)

    def draw_noise_on(self, device: torch.device, leading: torch.Size) -> Tensor:
        noise = torch.empty(2, *leading, self.actions.size, device=device)
        return torch.cat([noise[0].normal_(), noise[1].uniform_(-1, 1)], -1)

    def act(self, step: Step, state: State, explore: bool) -> tuple[Tree, State, dict[str, Tensor]]:
        action = self.choose(self.encoder(step.observation), step.noise if explore else None)
        return self.actions.to_tree(action), state, {}

    def choose(self, features: Tensor, noise: Tensor | None) -> Tensor:
        """A flat action, which explores if it is given a row of `BoundedActor.draw_noise`."""
        if noise is None:
            return self(features)
        normal, uniform = noise.chunk(2, dim=-1)
        return torch.where(self.is_warming_up, uniform, self.explore(features, normal))


class NoisyActor(BoundedActor):
    """A deterministic policy that explores by adding noise of the deviation `noise_scale`."""

    noise_scale: Tensor

    def __init__(
        self,
        spec: Spec,
        encoder: ObservationEncoder,
        hidden_sizes: Sequence[int],
        activation: Activation | None = None,
    ) -> None:
        super().__init__(spec, encoder, hidden_sizes, activation)
        self.register_buffer("noise_scale", torch.zeros(()))

    def explore(self, features: Tensor, normal_noise: Tensor) -> Tensor:
        return (self(features) + self.noise_scale * normal_noise).clamp(-1, 1)


class SquashedActor(BoundedActor):
    """The tanh of a Gaussian whose mean and spread both depend on the observation."""

    outputs_per_action = 2

    def sample(self, features: Tensor, normal_noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A flat action, through which gradients flow, and its log-probability."""
        mean, log_std = self._gaussian(features)
        noise = torch.randn_like(mean) if normal_noise is None else normal_noise
        return squashed_gaussian(mean, log_std, noise)

    def explore(self, features: Tensor, normal_noise: Tensor) -> Tensor:
        return self.sample(features, normal_noise)[0]

    def action_distribution(self, step: Step, state: State) -> Distribution:
        if state:  # It acts on more than the observation.
            return super().action_distribution(step, state)
        return _TanhGaussian(self.actions, *self._gaussian(self.encoder(step.observation)))

    def _gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.mlp(features).float().chunk(2, dim=-1)
        return mean, log_std.clamp(*_LOG_STD_RANGE)


class _TanhGaussian(NamedTuple):
    actions: FlatActions
    mean: Tensor
    log_std: Tensor

    def log_prob(self, action: Tree) -> Tensor:
        flat = self.actions.from_tree(action, self.mean.shape[:-1])
        noise = (flat.atanh() - self.mean) / self.log_std.exp()
        is_inside = (flat.abs() < 1).all(-1)
        return torch.where(is_inside, squashed_gaussian(self.mean, self.log_std, noise)[1], -torch.inf)

    def choice_probabilities(self) -> list[Tensor]:
        return []
