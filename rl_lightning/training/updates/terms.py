"""The named terms of a loss, kept beside the gradient so that one all-reduce carries both."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

_MOST_TERMS = 64


class Terms(Mapping[str, float]):
    """As a mapping, the terms of the latest minibatch, averaged over ranks."""

    SIZE = 2 * _MOST_TERMS

    def __init__(self, storage: Tensor) -> None:
        # A row of values and a row that marks which are present, since an eager loss may vary its terms.
        self._latest = storage.view(2, _MOST_TERMS)
        self._totals = torch.zeros_like(self._latest)
        self._slots: dict[str, int] = {}

    def __getitem__(self, name: str) -> float:
        return float(self.tensor(name))

    def tensor(self, name: str) -> Tensor:
        return self._latest[0, self._slots[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def write(self, terms: Mapping[str, Tensor]) -> None:
        self._latest.zero_()
        for name, value in terms.items():
            slot = self._slots.setdefault(name, len(self._slots))
            if slot >= _MOST_TERMS:
                raise ValueError(f"A loss may have at most {_MOST_TERMS} terms.")
            self._latest[0, slot].copy_(value.detach())
            self._latest[1, slot].fill_(1)

    def accumulate(self) -> None:
        self._totals += self._latest

    def take_means(self) -> dict[str, float]:
        """The mean of each term since the last call."""
        totals, counts = self._totals.tolist()
        self._totals.zero_()
        return {name: totals[slot] / counts[slot] for name, slot in self._slots.items() if counts[slot]}


def joint_means(each: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Those of several updates, with one total and one norm for all."""
    joint = {name: value for means in each for name, value in means.items()}
    if stepped := [means for means in each if means]:
        joint["total"] = sum(means["total"] for means in stepped)
        joint["gradient_norm"] = math.hypot(*(means["gradient_norm"] for means in stepped))
    return joint


def require_finite(terms: Mapping[str, float]) -> None:
    if broken := [f"{name} is {value}" for name, value in terms.items() if not math.isfinite(value)]:
        raise FloatingPointError(
            f"The update is not finite: {', '.join(broken)}. Lower learning_rate, scale large observations "
            "or rewards (normalize_observations, normalize_rewards), or check a custom loss or encoder."
        )


def total_loss(terms: Mapping[str, Tensor]) -> Tensor | None:
    """The sum of the terms that carry a gradient. The others are only for the log."""
    if not isinstance(terms, Mapping):
        raise TypeError(f"`losses` must return a dict from names to scalars, not a {type(terms).__name__}.")
    for name, value in terms.items():
        if not isinstance(value, Tensor) or value.dim():
            got = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else f"is {value!r}"
            raise ValueError(
                f"The loss term {name!r} {got}. Each term must be a scalar tensor: take its mean."
            )
    losses = [value for value in terms.values() if value.requires_grad]
    return sum(losses[1:], losses[0]) if losses else None
