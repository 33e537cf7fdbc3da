"""Acting on action values."""

import math

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.policy import State, Step
from rl_lightning.core.spaces import Tree
from rl_lightning.core.specs import Spec
from rl_lightning.nn.critics import QHead
from rl_lightning.nn.functional.values import best_action, value_of
from rl_lightning.nn.observations import ObservationEncoder
from rl_lightning.nn.policies.encoding import EncodingPolicy


class EpsilonGreedy(EncodingPolicy):
    """Takes the allowed action of the highest value, or with probability `epsilon` any allowed one.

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
        spread: float,
        memory_size: int = 0,
        reads_past: bool = True,
        records_values: bool = False,
    ) -> None:
        super().__init__(spec, encoder, memory_size, reads_past)
        self._options = spec.masks.size
        self._spread = spread
        self._records_values = records_values
        self.register_buffer("epsilon", torch.ones(()))

    def draw_noise(self, generator: np.random.Generator, steps: int) -> np.ndarray:
        return generator.random((steps, 1 + self._options))

    def act(self, step: Step, state: State, explore: bool) -> tuple[Tree, State, dict[str, Tensor]]:
        features, state = self.step_features(step, state)
        values = self.head.values(features)
        action = best = best_action(values, step.action_mask)
        if not explore:
            return action, state, {}
        epsilon = self.epsilon
        if self._spread:
            epsilon = (epsilon.log() * (1 + self._spread * step.place)).exp()
        any_allowed = torch.where(step.action_mask, step.noise[:, 1:], -math.inf).argmax(-1)
        action = torch.where((step.noise[:, 0] < epsilon) | self.is_warming_up, any_allowed, best)
        if not self._records_values:
            return action, state, {}
        return action, state, {"value": value_of(values, action), "best_value": value_of(values, best)}
