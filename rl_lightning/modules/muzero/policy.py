"""Acting by a search in a learned model."""

import math

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.policy import Policy, State, Step
from rl_lightning.core.spaces import Tree
from rl_lightning.modules.muzero.networks import PlanningNetworks
from rl_lightning.modules.muzero.search import search


class SearchPolicy(Policy):
    """Searches for all its envs at once, and records `search_policy`: each action's share of the visits.

    Args:
        simulations: 0 acts on the prior alone.
        noise_alpha: of the Dirichlet noise that explores at the root.
        noise_share: its weight against the prior.
        groups: how many `temperatures` there are. Envs are divided among them in order.
    """

    temperatures: Tensor

    def __init__(
        self,
        networks: PlanningNetworks,
        simulations: int,
        discount: float,
        noise_alpha: float,
        noise_share: float,
        groups: int,
    ) -> None:
        super().__init__()
        self.networks = networks
        self._simulations, self._discount = simulations, discount
        self._noise_alpha, self._noise_share = noise_alpha, noise_share
        self.register_buffer("temperatures", torch.ones(groups), persistent=False)

    def draw_noise(self, generator: np.random.Generator, steps: int) -> np.ndarray:
        shape = (steps, self.networks.one_hot.size)
        # Gamma draws make a Dirichlet draw over whichever actions turn out to be allowed.
        shares = np.maximum(generator.gamma(self._noise_alpha, size=shape), 1e-30)
        return np.concatenate([shares, generator.gumbel(size=shape)], axis=1)

    def act(self, step: Step, state: State, explore: bool) -> tuple[Tree, State, dict[str, Tensor]]:
        root, allowed = self.networks.represent(step.observation), step.action_mask
        logits, value, _ = self.networks.predict(root)
        prior = torch.where(allowed, logits, -math.inf).softmax(-1)
        if explore:
            shares, gumbel = step.noise.chunk(2, dim=-1)
            shares = shares * allowed
            prior = prior.lerp(shares / shares.sum(-1, keepdim=True), self._noise_share)
        shares = rank = prior
        if self._simulations:
            value = self.networks.code(value)
            visits, _ = search(self.networks, root, prior, value, self._simulations, self._discount)
            shares, rank = visits / self._simulations, visits + prior / 2  # The prior breaks ties.
        if not explore:
            return rank.argmax(-1), state, {}
        groups = len(self.temperatures)
        temperature = self.temperatures.index_select(0, (step.place * groups).long().clamp(max=groups - 1))
        # The largest of these is a draw from the shares to the power of 1 / temperature.
        drawn = shares.log() + temperature.clamp(min=1e-3).unsqueeze(-1) * gumbel
        drawn = torch.where(self.is_warming_up, torch.where(allowed, gumbel, -math.inf), drawn)
        return drawn.argmax(-1), state, {"search_policy": shares}
