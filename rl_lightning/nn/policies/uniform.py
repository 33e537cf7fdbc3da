"""Acting at random."""

import numpy as np
from torch import Tensor

from rl_lightning.core.policy import Policy, State, Step
from rl_lightning.core.spaces import Layout, Tree
from rl_lightning.nn.heads import UniformActionHead
from rl_lightning.nn.observations import ObservationEncoder


class UniformPolicy(Policy):
    """Takes any allowed action. A number without bounds is drawn from -1 to 1.

    Args:
        encoder: one that is being trained on what the policy finds. Acting does not use it.
    """

    is_random = True

    def __init__(self, actions: Layout, encoder: ObservationEncoder | None = None) -> None:
        super().__init__()
        self.head = UniformActionHead(actions)
        if encoder is not None:
            self.encoder = encoder

    def draw_noise(self, generator: np.random.Generator, steps: int) -> np.ndarray:
        return generator.uniform(-1, 1, (steps, self.head.size))

    def act(self, step: Step, state: State, explore: bool) -> tuple[Tree, State, dict[str, Tensor]]:
        outputs = step.previous_reward.new_zeros(step.first.shape[0], self.head.size)
        distribution = self.head(outputs, step.action_mask)
        return distribution.sample(step.noise) if explore else distribution.mode(), state, {}
