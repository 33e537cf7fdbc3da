"""Acting by a search in a learned model."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_lightning.modules.muzero.networks import PlanningNetworks
from rl_lightning.modules.muzero.search import search
from rl_lightning.nn import Policy, State, Step, Tree


class SearchSettings(NamedTuple):
    simulations: int
    """0 acts on the prior alone."""
    discount: float
    noise_alpha: float
    """Of the Dirichlet noise that explores at the root."""
    noise_share: float
    """Its weight against the prior."""


class SearchPolicy(Policy):
    """Searches for all its envs at once, and records `search_policy`: each action's share of the visits.

    Args:
        groups: how many `temperatures` there are. Envs are divided among them in order.
    """

    temperatures: Tensor

    def __init__(self, networks: PlanningNetworks, settings: SearchSettings, groups: int) -> None:
        super().__init__()
        self.networks, self.settings = networks, settings
        self.register_buffer("temperatures", torch.ones(groups), persistent=False)

    def draw_noise(self, generator: np.random.Generator, steps: int) -> np.ndarray:
        shape = (steps, self.networks.one_hot.size)
        # Gamma draws make a Dirichlet draw over whichever actions turn out to be allowed.
        shares = np.maximum(generator.gamma(self.settings.noise_alpha, size=shape), 1e-30)
        return np.concatenate([shares, generator.gumbel(size=shape)], axis=1)

    def act(self, step: Step, state: State, explore: bool) -> tuple[Tree, State, dict[str, Tensor]]:
        root, allowed = self.networks.represent(step.observation), step.action_mask
        logits, value, _ = self.networks.predict(root)
        prior = torch.where(allowed, logits, -math.inf).softmax(-1)
        if explore:
            shares, gumbel = step.noise.chunk(2, dim=-1)
            shares = shares * allowed
            prior = prior.lerp(shares / shares.sum(-1, keepdim=True), self.settings.noise_share)
        shares = rank = prior
        if self.settings.simulations:
            value = self.networks.code(value)
            visits, _ = search(
                self.networks, root, prior, value, self.settings.simulations, self.settings.discount
            )
            shares, rank = visits / self.settings.simulations, visits + prior / 2  # The prior breaks ties.
        if not explore:
            return rank.argmax(-1), state, {}
        groups = len(self.temperatures)
        temperature = self.temperatures.index_select(0, (step.place * groups).long().clamp(max=groups - 1))
        # The largest of these is a draw from the shares to the power of 1 / temperature.
        drawn = shares.log() + temperature.clamp(min=1e-3).unsqueeze(-1) * gumbel
        drawn = torch.where(self.is_warming_up, torch.where(allowed, gumbel, -math.inf), drawn)
        return drawn.argmax(-1), state, {"search_policy": shares}
