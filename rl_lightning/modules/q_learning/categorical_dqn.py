"""Categorical DQN, or C51 (Bellemare et al. 2017, arXiv:1707.06887)."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.settings import BUILT
from rl_lightning.modules.q_learning.dqn import DQNModule
from rl_lightning.ops.values import project, value_of


class CategoricalDQNModule(DQNModule):
    """DQN that learns a distribution of returns. It takes every argument of `DQNModule` too.

    Args:
        n_atoms: how many returns the distribution is over.
        v_min: the lowest of them. Returns beyond the range count as its ends, so set it for the task.
        v_max: the highest.
    """

    def __init__(
        self, *, n_atoms: Count = 51, v_min: float = -100.0, v_max: float = 100.0, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self.n_atoms = self.changeable("n_atoms", n_atoms, checks.count, 2, until=BUILT)
        self.v_min = self.changeable("v_min", v_min, checks.number, until=BUILT)
        self.v_max = self.changeable("v_max", v_max, checks.number, until=BUILT)

    def check_settings(self) -> None:
        super().check_settings()
        if self.v_min >= self.v_max:
            raise ValueError(f"v_min must be below v_max, but they are {self.v_min} and {self.v_max}.")

    def make_support(self) -> Tensor:
        return torch.linspace(self.v_min, self.v_max, self.n_atoms)

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        head = self.policy.head
        logits = value_of(head(features), batch["action"])
        returns = batch["reward"].unsqueeze(-1) + batch["discount"].unsqueeze(-1) * head.support
        target = project(returns, self.next_outputs(batch).log_softmax(-1).exp(), self.v_min, self.v_max)
        cross_entropy = -(target * logits.log_softmax(-1)).sum(-1)
        entropy = -(target * target.clamp(min=1e-12).log()).sum(-1)
        return {
            "value": (batch["weight"] * cross_entropy).mean(),
            "train/value": head.expectations(logits.detach()).mean(),
            "priority": cross_entropy.detach() - entropy,  # The divergence, as in Rainbow.
        }
