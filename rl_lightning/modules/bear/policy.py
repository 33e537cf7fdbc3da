"""BEAR's actor, and how a critic picks among its actions."""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from rl_lightning.nn import Critics, Distribution, Policy, SquashedActor, State, Step, Tree


class UnsquashingActor(SquashedActor):
    def unsquashed(self, features: Tensor, normal_noise: Tensor) -> Tensor:
        """What `sample` takes the tanh of."""
        mean, log_std = self._gaussian(features)
        return mean + log_std.exp() * normal_noise


class BestOfSamples(Policy):
    """Takes the first critic's favourite of `count` draws from the actor. It explores as the actor does.

    The draws' noise is fixed, so that `predict`, evaluation and an export are one function of an observation.
    """

    picks_among_actions = True
    noise: Tensor

    def __init__(self, actor: UnsquashingActor, critics: Critics, count: int) -> None:
        super().__init__()
        self.actor, self.critics, self.is_warming_up = actor, critics, actor.is_warming_up
        noise = torch.tensor(_even_noise(count, actor.actions.size), device=actor.is_warming_up.device)
        self.register_buffer("noise", noise, persistent=False)

    def forward(self, observation: Tree) -> Tensor:
        """`[B, size]` flat actions."""
        features = self.actor.encoder(observation)
        seen = features if self.critics.encoder is self.actor.encoder else self.critics.encoder(observation)
        actions = self.actor.unsquashed(features.unsqueeze(1), self.noise).tanh()
        (values,) = self.critics(seen.unsqueeze(1).expand(-1, len(self.noise), -1), actions, count=1)
        best = values.argmax(1)[:, None, None].expand(-1, 1, actions.shape[2])
        return actions.gather(1, best).squeeze(1)

    def act(self, step: Step, state: State, explore: bool) -> tuple[Tree, State, dict[str, Tensor]]:
        if explore:
            return self.actor.act(step, state, explore)
        return self.actor.actions.to_tree(self(step.observation)), state, {}

    def draw_noise(self, generator: np.random.Generator, steps: int) -> np.ndarray:
        return self.actor.draw_noise(generator, steps)

    def draw_noise_on(self, device: torch.device, leading: torch.Size) -> Tensor:
        return self.actor.draw_noise_on(device, leading)

    def action_distribution(self, step: Step, state: State) -> Distribution:
        return self.actor.action_distribution(step, state)


@functools.cache
def _even_noise(count: int, size: int) -> list[list[float]]:
    """Sobol's points as normal noise. They need no seed, and the first is 0, for the likeliest action."""
    with torch.device("cpu"):
        return torch.special.ndtri(SobolEngine(size).draw(count + 1, dtype=torch.float32)[1:]).tolist()
