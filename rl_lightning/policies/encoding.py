"""The part that all policies share: from what an env shows to features."""

import torch
from torch import Tensor

from rl_lightning.core.policy import Policy, State, Step
from rl_lightning.core.spaces import Tree
from rl_lightning.core.specs import Spec
from rl_lightning.networks.heads import ActionEncoder
from rl_lightning.networks.observations import ObservationEncoder
from rl_lightning.networks.recurrent import LSTMCore
from rl_lightning.ops.values import symlog


class EncodingPolicy(Policy):
    """An encoder and, with a `memory_size`, an LSTM.

    Args:
        reads_past: the LSTM also gets the previous action and reward.
    """

    def __init__(
        self, spec: Spec, encoder: ObservationEncoder, memory_size: int = 0, reads_past: bool = True
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.feature_size = memory_size or encoder.size
        self.reads_reward = bool(memory_size) and reads_past
        self.core: LSTMCore | None = None
        if memory_size:
            self.action_encoder = ActionEncoder(spec.actions)
            self.core = LSTMCore(encoder.size + reads_past * (self.action_encoder.size + 1), memory_size)

    def features(
        self, observation: Tree, previous_action: Tree, previous_reward: Tensor, first: Tensor, state: State
    ) -> tuple[Tensor, State]:
        """The features of `[T, B]` steps, and the state after each, given the state before the first.

        One step may also be given with the leading shape `[B]`, and its results then have that shape.
        """
        inputs = self.encoder(observation)
        if self.core is None:
            return inputs, {}
        if self.reads_reward:
            # The logarithm keeps rewards of any scale from saturating the gates.
            reward = symlog(previous_reward)
            past = torch.cat([self.action_encoder(previous_action, first.shape), reward.unsqueeze(-1)], -1)
            inputs = torch.cat([inputs, past * ~first.unsqueeze(-1)], dim=-1)
        if first.dim() == 1:
            states = {name: rows[0] for name, rows in self.core(inputs[None], first[None], state).items()}
        else:
            states = self.core(inputs, first, state)
        return states["hidden"], states

    def step_features(self, step: Step, state: State) -> tuple[Tensor, State]:
        return self.features(step.observation, step.previous_action, step.previous_reward, step.first, state)

    def initial_state(self, count: int) -> State:
        return {} if self.core is None else self.core.initial_state(count)
