"""A stochastic policy, with or without memory."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.policy import Policy, State, Step
from rl_lightning.core.spaces import Tree
from rl_lightning.core.specs import Spec
from rl_lightning.networks.heads import ActionDistribution, ActionEncoder, ActionHead
from rl_lightning.networks.layers import mlp
from rl_lightning.networks.observations import ObservationEncoder
from rl_lightning.networks.recurrent import LSTMCore


class Actor(Policy):
    """Encoder, optional LSTM, MLP and action distribution. A critic can share its `features`."""

    def __init__(
        self, spec: Spec, encoder: ObservationEncoder, hidden_sizes: Sequence[int], memory_size: int
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.feature_size = memory_size or encoder.size
        self.core: LSTMCore | None = None
        if memory_size:
            self.reads_reward = True
            self.action_encoder = ActionEncoder(spec.actions)
            self.core = LSTMCore(encoder.size + self.action_encoder.size + 1, memory_size)
        self.head = ActionHead(spec.actions)
        self.mlp = mlp(self.feature_size, hidden_sizes, self.head.size, output_gain=0.01)

    def features(
        self, observation: Tree, previous_action: Tree, previous_reward: Tensor, first: Tensor, state: State
    ) -> tuple[Tensor, State]:
        """The features of `[T, B]` steps, and the state after each, given the state before the first.

        One step may also be given with the leading shape `[B]`, and its results then have that shape.
        """
        features = self.encoder(observation)
        if self.core is None:
            return features, {}
        # The logarithm keeps rewards of any scale from saturating the gates.
        reward = previous_reward.sign() * previous_reward.abs().log1p()
        past = torch.cat([self.action_encoder(previous_action, first.shape), reward.unsqueeze(-1)], dim=-1)
        inputs = torch.cat([features, past * ~first.unsqueeze(-1)], dim=-1)
        if first.dim() == 1:
            states = {name: rows[0] for name, rows in self.core(inputs[None], first[None], state).items()}
        else:
            states = self.core(inputs, first, state)
        return states["hidden"], states

    def distribution(self, features: Tensor, action_mask: Tensor) -> ActionDistribution:
        return self.head(self.mlp(features), action_mask)

    def initial_state(self, count: int) -> State:
        return {} if self.core is None else self.core.initial_state(count)

    def draw_noise(self, generator: np.random.Generator, steps: int) -> np.ndarray:
        return self.head.draw_noise(generator, steps)

    def act(self, step: Step, state: State, explore: bool) -> tuple[Tree, State, dict[str, Tensor]]:
        features, state = self.features(
            step.observation, step.previous_action, step.previous_reward, step.first, state
        )
        distribution = self.distribution(features, step.action_mask)
        if not explore:
            return distribution.mode(), state, {}
        action = distribution.sample(step.noise)
        return action, state, {"log_prob": distribution.log_prob(action)}
