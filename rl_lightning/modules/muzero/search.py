"""pUCT tree search, for a batch of roots at once (Schrittwieser et al. 2020, arXiv:1911.08265, appendix B).

The trees are arrays with a slot for each node, and simulation N makes node N. No operation depends on the
data for its shape or its count, so a whole search can be compiled or exported. In place of a walk down, every
node picks its best edge at once; in place of a walk up, each node keeps what its path adds to each ancestor.

An edge that has not been tried is worth its node's mean value. The paper gives it the lowest value seen,
under which a small search seldom questions its prior.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_EXPLORATION, _EXPLORATION_BASE = 1.25, 19652
_LEAST_SPAN = 0.01  # Values closer than this are not stretched to span [0, 1].


class Outcome(NamedTuple):
    """What a model makes of an action in each of B states."""

    state: Tensor
    reward: Tensor
    prior: Tensor
    """`[B, actions]`. An action of probability 0 is never tried."""
    value: Tensor


Model = Callable[[Tensor, Tensor], Outcome]


def search(
    model: Model, state: Tensor, prior: Tensor, value: Tensor, simulations: int, discount: float
) -> tuple[Tensor, Tensor]:
    """How often each action of the roots was tried, and its mean return, both `[B, actions]`.

    Args:
        discount: negative where two players take turns, and rewards and values are those of the one to move.
    """
    trees = _Trees(state, prior, value, simulations + 1, discount)
    for node in range(1, simulations + 1):
        parent, action = trees.select(deepest=node - 1)
        trees.expand(node, parent, action, model)
    children = trees.children[:, :, 0]
    return trees.visits.gather(1, children), trees.means.gather(1, children)


class _Trees:
    """An edge's statistics are kept at the node that it leads to. Node 0, the root, stands for "no child"."""

    def __init__(self, state: Tensor, prior: Tensor, value: Tensor, size: int, discount: float) -> None:
        count, actions = prior.shape
        self._discount = discount
        self._nodes = torch.arange(size, device=prior.device)
        self._trees = torch.arange(count, device=prior.device)
        self.children = self._nodes.new_zeros(count, actions, size)
        self._priors = prior.new_zeros(count, actions, size)
        self.visits, self._totals, self.means, self._values = (prior.new_zeros(count, size) for _ in range(4))
        self._low, self._high = value.unsqueeze(1), value.unsqueeze(1)
        self._states = state.new_empty(size, *state.shape)
        # For each node and each edge: whether the edge is above the node, the discounted rewards from the
        # edge down to the node, and the weight of the node's value in the edge's return.
        self._paths = prior.new_empty(size, count, 3, size)
        self._states[0], self._priors[:, :, 0], self._values[:, 0] = state, prior, value
        self._paths[0].zero_()

    def select(self, deepest: int) -> tuple[Tensor, Tensor]:
        """Where each tree's best edges leave it: a node and an action, each `[B, 1]`."""
        children = self.children.flatten(1)
        tries, means = (
            each.gather(1, children).view(self.children.shape) for each in (self.visits, self.means)
        )
        seen = tries.sum(1, keepdim=True) + 1
        usual = ((tries * means).sum(1, keepdim=True) + self._values.unsqueeze(1)) / seen
        low, span = self._low.unsqueeze(1), (self._high - self._low).clamp(min=_LEAST_SPAN).unsqueeze(1)
        worth = (torch.where(tries > 0, means, usual) - low) / span
        weight = seen.sqrt() * (((seen + 1) / _EXPLORATION_BASE).log1p() + _EXPLORATION)
        best = torch.where(self._priors > 0, worth + self._priors * weight / (tries + 1), -math.inf).argmax(1)
        following = self.children.gather(1, best.unsqueeze(1)).squeeze(1)
        reached = torch.where(following > 0, following, self._nodes)
        for _ in range(max(deepest - 1, 0).bit_length()):  # Each round doubles the steps taken.
            reached = reached.gather(1, reached)
        return reached[:, :1], best.gather(1, reached[:, :1])

    def expand(self, node: int, parent: Tensor, action: Tensor, model: Model) -> None:
        """Add a node, and back its value up."""
        rows = parent.squeeze(1) * self._trees.shape[0] + self._trees
        outcome = model(self._states.flatten(0, 1).index_select(0, rows), action.squeeze(1))
        self._states[node], self._priors[:, :, node] = outcome.state, outcome.prior
        self._values[:, node] = outcome.value
        edge = action * len(self._nodes) + parent
        children = self.children.flatten(1).scatter_add(1, edge, torch.full_like(edge, node))
        self.children = children.view(self.children.shape)

        is_above, rewards, weight = self._paths.flatten(0, 1).index_select(0, rows).unbind(1)
        is_new = self._nodes == self._nodes[node]
        is_above, weight = is_above + is_new, weight + is_new
        rewards, weight = rewards + weight * outcome.reward.unsqueeze(1), weight * self._discount
        self._paths[node] = torch.stack([is_above, rewards, weight], 1)
        self.visits = self.visits + is_above
        self._totals = self._totals + rewards + weight * outcome.value.unsqueeze(1)
        self.means = self._totals / self.visits.clamp(min=1)
        tried = self.visits > 0
        self._low = torch.where(tried, self.means, self._low).amin(1, keepdim=True).minimum(self._low)
        self._high = torch.where(tried, self.means, self._high).amax(1, keepdim=True).maximum(self._high)
