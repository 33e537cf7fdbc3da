"""Categorical DQN, or C51 (Bellemare et al. 2017, arXiv:1707.06887)."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.compiler.guards import disturb
from rl_lightning.core.declarations import setting
from rl_lightning.core.log import logger
from rl_lightning.modules.dqn.module import DQNModule
from rl_lightning.nn import UPDATES_BETWEEN_LOOKS, overshoot, project, value_of, widened

_PAPERS_RANGE = (-10.0, 10.0)


class CategoricalDQNModule(DQNModule):
    """DQN that learns a distribution of returns."""

    n_atoms: int = setting(51, "how many returns the distribution is over.", low=2, until="built")
    v_min: float | None = setting(
        None,
        "the lowest of them at the start. None is the paper's -10, or that of a checkpoint that is loaded or "
        "resumed. The range is widened when returns go beyond it.",
        until="built",
    )
    v_max: float | None = setting(None, "the highest. None is 10, or the checkpoint's.", until="built")
    clip_returns: bool = setting(
        False, "keep the range, and count returns beyond it as its ends, as the paper does."
    )

    _overshoot: Tensor

    carried_over = (*DQNModule.carried_over, "_overshoot")

    def check_settings(self) -> None:
        low, high = self._given_range(_PAPERS_RANGE)
        if low >= high:
            raise ValueError(f"v_min must be below v_max, but they are {low} and {high}. Pass both.")

    def _given_range(self, default: tuple[float, float]) -> tuple[float, float]:
        low, high = default
        return low if self.v_min is None else self.v_min, high if self.v_max is None else self.v_max

    def make_support(self) -> Tensor:
        self.register_buffer("_overshoot", torch.zeros(2), persistent=False)  # The most since the last look.
        self._first_range = self._range = self._given_range(_PAPERS_RANGE)
        return torch.linspace(*self._range, self.n_atoms)

    def learn(self, batch: TensorDict) -> None:
        super().learn(batch)
        if not self.updates % UPDATES_BETWEEN_LOOKS and not self.clip_returns:
            self._cover_returns()

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        head, discount = self.policy.head, batch["discount"]
        logits = value_of(head(features), batch["action"])
        returns = batch["reward"].unsqueeze(-1) + discount.unsqueeze(-1) * head.support
        probabilities = self.next_outputs(batch).log_softmax(-1).exp()
        beyond = overshoot(returns, probabilities, discount, *self._range)
        self._overshoot.copy_(self._overshoot.maximum(beyond))
        target = project(returns, probabilities, *self._range)
        cross_entropy = -(target * logits.log_softmax(-1)).sum(-1)
        entropy = -(target * target.clamp(min=1e-12).log()).sum(-1)
        return {
            "value": (batch["weight"] * cross_entropy).mean(),
            "train/value": head.expectations(logits.detach()).mean(),
            "priority": cross_entropy.detach() - entropy,  # The divergence, as in Rainbow.
        }

    def _cover_returns(self) -> None:
        low, high = self._range
        means = (self.ranks.sum(self._overshoot) / self.ranks.size).tolist()
        self._overshoot.zero_()
        below, above = (each if each > (high - low) / (self.n_atoms - 1) / 2 else 0 for each in means)
        if below or above:
            self._range = low, high = widened(low, high, low - below, high + above)
            for network in (self.policy, self.target):
                network.head.move_support(torch.linspace(low, high, self.n_atoms, device=self.device))
            disturb()
            if not self.ranks.rank:
                logger.info(f"Returns go beyond v_min or v_max, so the atoms now span {low:g} to {high:g}.")

    def get_extra_state(self) -> dict[str, Any]:
        ranges = {"first_range": self._first_range, "range": self._range} if self.spec else {}
        return super().get_extra_state() | ranges

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        if self.spec is None:
            return
        arguments = state["arguments"]  # Version 1 has only those, and the defaults of its time.
        low, high = state.get("first_range", (arguments.get("v_min", -100), arguments.get("v_max", 100)))
        first = float(low), float(high)
        if self._given_range(first) != first:
            raise ValueError(
                f"The checkpoint was trained with v_min={first[0]} and v_max={first[1]}, which its outputs "
                "stand for. Pass those, or neither. The range widens by itself where returns need it."
            )
        self._first_range = first
        self._range = low, high = state.get("range", first)
        for network in (self.policy, self.target):
            network.head.support.copy_(torch.linspace(low, high, self.n_atoms))  # type: ignore[union-attr]
