"""The part that all policies share: from what an env shows to features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning.core.policy import Policy, State, Step, prefixed, unprefixed
from rl_lightning.core.spaces import Tree
from rl_lightning.core.specs import Spec
from rl_lightning.nn.functional.values import symlog
from rl_lightning.nn.heads import ActionEncoder
from rl_lightning.nn.layers import orthogonal_mlp
from rl_lightning.nn.observations import ObservationEncoder
from rl_lightning.nn.recurrent import LSTMCore


class EncodingPolicy(Policy):
    """An encoder and, with a `memory_size`, an LSTM.

    Args:
        reads_past: the LSTM also gets the previous action and reward.
        informants: their beliefs follow the features, and get no gradient from them.
    """

    def __init__(
        self,
        spec: Spec,
        encoder: ObservationEncoder,
        memory_size: int = 0,
        reads_past: bool = True,
        informants: Sequence["Informant"] = (),
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.feature_size = memory_size or encoder.size
        self.core: LSTMCore | None = None
        if memory_size:
            self.action_encoder = ActionEncoder(spec.actions)
            self.core = LSTMCore(encoder.size + reads_past * (self.action_encoder.size + 1), memory_size)
        self._reads_past = bool(memory_size) and reads_past
        self.informants: Any = nn.ModuleList(informants)
        self.feature_size += sum(each.classes for each in informants)
        self.show_reward(True)

    def show_reward(self, is_shown: bool) -> None:
        """To each LSTM that reads the past. Otherwise that input is 0, so the same weights fit."""
        self._is_shown_reward = is_shown
        for informant in self.informants:
            informant.show_reward(is_shown)
        self.reads_reward = (is_shown and self._reads_past) or any(
            each.reads_reward for each in self.informants
        )

    def features(
        self, observation: Tree, previous_action: Tree, previous_reward: Tensor, first: Tensor, state: State
    ) -> tuple[Tensor, State]:
        """The features of `[T, B]` steps, and the state after each, given the state before the first.

        One step may also be given with the leading shape `[B]`, and its results then have that shape.
        """
        steps = observation, previous_action, previous_reward, first
        features, states = self._own_features(*steps, state)
        for index, informant in enumerate(self.informants):
            with torch.no_grad():
                logits, own = informant(*steps, unprefixed(f"informant{index}", state))
            features = torch.cat([features, logits.softmax(-1)], -1)
            states = states | prefixed(f"informant{index}", own)
        return features, states

    def _own_features(
        self, observation: Tree, previous_action: Tree, previous_reward: Tensor, first: Tensor, state: State
    ) -> tuple[Tensor, State]:
        inputs = self.encoder(observation)
        if self.core is None:
            return inputs, {}
        if self._reads_past:
            # The logarithm keeps rewards of any scale from saturating the gates.
            reward = symlog(previous_reward) if self._is_shown_reward else torch.zeros_like(previous_reward)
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
        state = {} if self.core is None else self.core.initial_state(count)
        for index, informant in enumerate(self.informants):
            state |= prefixed(f"informant{index}", informant.initial_state(count))
        return state


class Informant(EncodingPolicy):
    """A classifier of what is hidden, with an encoder and a memory of its own. It never acts."""

    def __init__(
        self, spec: Spec, encoder: ObservationEncoder, memory_size: int, sizes: Sequence[int], classes: int
    ) -> None:
        super().__init__(spec, encoder, memory_size)
        self.classes = classes
        self.mlp = orthogonal_mlp(self.feature_size, sizes, classes, output_gain=0.01)

    def forward(self, *steps_and_state: Any) -> tuple[Tensor, State]:
        """As `features`, with logits in their place."""
        features, states = self.features(*steps_and_state)
        return self.mlp(features).float(), states
