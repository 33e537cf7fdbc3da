"""Action masks: from what an env gives to one flat row of booleans, an entry per discrete choice."""

from typing import Any

import numpy as np

from rl_lightning.core.spaces import Layout, Leaf


class MaskReader:
    """Reads masks in the form that `Space.sample(mask=...)` takes, or already flat."""

    def __init__(self, actions: Layout) -> None:
        self._actions = actions
        self._leaves = [leaf for leaf in actions.leaves if not leaf.is_box]
        options = np.array([size for leaf in self._leaves for size in leaf.options.flat], np.int64)
        self._choice_starts = np.cumsum(options) - options
        self.size = int(options.sum())

    def __call__(self, mask: Any) -> np.ndarray:
        if self._actions.is_nested and not isinstance(mask, np.ndarray):
            row = np.concatenate([self._read(leaf, _part(leaf, mask)) for leaf in self._leaves])
        elif len(self._leaves) == 1:
            row = self._read(self._leaves[0], mask)
        else:
            row = mask.reshape(-1) != 0
        if row.size != self.size:
            raise ValueError(
                f"action_mask has {row.size} entries, but {self._actions.space} has {self.size} choices."
            )
        if not np.logical_or.reduceat(row, self._choice_starts).all():
            raise ValueError("action_mask allows no action. Allow at least one, or end the episode.")
        return row

    @staticmethod
    def _read(leaf: Leaf, mask: Any) -> np.ndarray:
        if mask is None:
            return np.ones(leaf.options.sum(), bool)
        values = _flatten(mask)
        if not (leaf.is_binary and values.size == leaf.size):
            return values != 0
        if values.dtype == bool:
            raise ValueError(
                "One boolean per bit is ambiguous as an action_mask for MultiBinary. Give Gymnasium's "
                "integers (0 forces 0, 1 forces 1, 2 is free), or two booleans per bit."
            )
        return np.stack([values != 1, values != 0], axis=-1).reshape(-1)


def _part(leaf: Leaf, mask: Any) -> Any:
    try:
        for key in leaf.path:
            mask = None if mask is None else mask[key]
    except (LookupError, TypeError):
        raise ValueError(f"action_mask has no part for {leaf.label}. Give None to leave it free.") from None
    return mask


def _flatten(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_flatten(part) for part in mask])
    return np.asarray(mask).reshape(-1)
