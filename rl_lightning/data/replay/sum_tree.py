"""Drawing indices in proportion to their weights."""

import numpy as np

from rl_lightning.core.arrays import Arrays, Forms

# A NumPy call costs more than summing this many numbers, so a wide, shallow tree is the quick one.
_BRANCHES = 32


class SumTree:
    def __init__(self, size: int) -> None:
        self.forms: Forms = {}
        while not self.forms or size > 1:
            size = -(-size // _BRANCHES)
            self.forms["tree", str(len(self.forms))] = ((size, _BRANCHES), np.float64)

    def attach(self, arrays: Arrays) -> None:
        self._levels = [arrays[key] for key in self.forms]  # Leaves first. Each row is one node's children.
        self.weights = self._levels[0].reshape(-1)

    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        """Sums are made afresh: adding differences would let rounding give weight to empty leaves."""
        self.weights[indices] = weights
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            indices = indices // _BRANCHES
            parents.reshape(-1)[indices] = children.take(indices, axis=0).sum(1)

    def find(self, shares: np.ndarray) -> np.ndarray:
        """The leaves at these shares, from 0 to 1, of the total. None has a weight of 0."""
        nodes = np.zeros(len(shares), np.int64)
        draws = np.arange(len(shares))
        rest = shares * self.total()
        for level in reversed(self._levels):
            children = level.take(nodes, axis=0)
            ends = children.cumsum(1)
            rest = np.minimum(np.maximum(rest, 0), np.nextafter(ends[:, -1], 0))
            child = (ends > rest[:, None]).argmax(1)
            rest -= ends[draws, child] - children[draws, child]
            nodes = nodes * _BRANCHES + child
        return nodes
