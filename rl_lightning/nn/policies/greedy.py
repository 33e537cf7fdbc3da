"""Acting on action values."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.core.policy import State, Step
from rl_lightning.core.spaces import Tree
from rl_lightning.core.specs import Spec
from rl_lightning.nn.critics import QHead
from rl_lightning.nn.functional.values import best_action, value_of
from rl_lightning.nn.heads import ActionDistribution, ActionHead
from rl_lightning.nn.observations import ObservationEncoder
from rl_lightning.nn.policies.encoding import EncodingPolicy


class EpsilonGreedy(EncodingPolicy):
    """Takes the allowed action of the highest value, or with probability `epsilon` any allowed one.

    Give it a `head`, a `QHead` on its `feature_size`.

    Args:
        spread: an env's own rate is `epsilon ** (1 + spread * place)`, as in Ape-X (Horgan et al. 2018).
        records_values: keep `value`, of the action taken, and `best_value` with each step.
    """

    head: QHead
    epsilon: Tensor

    def __init__(
        self,
        spec: Spec,
        encoder: ObservationEncoder,
        spread: float = 0.0,
        memory_size: int = 0,
        reads_past: bool = True,
        records_values: bool = False,
    ) -> None:
        super().__init__(spec, encoder, memory_size, reads_past)
        self._actions, self._options = spec.actions, spec.masks.size
        self.spread = spread
        self._records_values = records_values
        self.register_buffer("epsilon", torch.ones(()))

    def draw_noise(self, generator: np.random.Generator, steps: int) -> np.ndarray:
        return generator.random((steps, 1 + self._options))

    def draw_noise_on(self, device: torch.device, leading: torch.Size) -> Tensor:
        return torch.rand(*leading, 1 + self._options, device=device)

    def act(self, step: Step, state: State, explore: bool) -> tuple[Tree, State, dict[str, Tensor]]:
        features, state = self.step_features(step, state)
        values = self.head.values(features)
        action = best = best_action(values, step.action_mask)
        if not explore:
            return action, state, {}
        any_allowed = torch.where(step.action_mask, step.noise[:, 1:], -math.inf).argmax(-1)
        action = torch.where((step.noise[:, 0] < self._rate(step)) | self.is_warming_up, any_allowed, best)
        if not self._records_values:
            return action, state, {}
        return action, state, {"value": value_of(values, action), "best_value": value_of(values, best)}

    def action_distribution(self, step: Step, state: State) -> ActionDistribution:
        allowed, rate = step.action_mask, self._rate(step).reshape(-1, 1)
        best = best_action(self.head.values(self.step_features(step, state)[0]), allowed)
        shares = rate / allowed.sum(-1, keepdim=True) + (1 - rate) * nn.functional.one_hot(
            best, self._options
        )
        return ActionHead(self._actions)(shares.log(), allowed)

    def _rate(self, step: Step) -> Tensor:
        return (self.epsilon.log() * (1 + self.spread * step.place)).exp() if self.spread else self.epsilon
