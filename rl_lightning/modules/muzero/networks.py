"""MuZero's three functions: from an observation to a state, from there to the next, and to a guess."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.modules.muzero.search import Outcome
from rl_lightning.nn import (
    Conv,
    ObservationEncoder,
    OneHot,
    Residual,
    ScalarCode,
    Tree,
    move_atoms,
    normed,
    normed_mlp,
)

_HEAD_CHANNELS = 8


class PlanningNetworks(nn.Module):
    """States are `[N, state_size]`, and normalised, so that an unroll keeps its scale.

    Args:
        maps: the shape of the maps that `encoder` gives, for convolutional networks. None for MLPs, whose
            state is as wide as the last of `hidden_sizes`.
        blocks: the residual blocks of the convolutional representation, and of the dynamics.
    """

    def __init__(
        self,
        encoder: ObservationEncoder,
        actions: int,
        code: ScalarCode,
        hidden_sizes: Sequence[int],
        maps: tuple[int, int, int] | None = None,
        blocks: int = 1,
    ) -> None:
        super().__init__()
        self.encoder, self.code = encoder, code
        self.one_hot = OneHot(np.array([actions]))
        self._outputs = [actions, code.size, code.size]
        reading: list[nn.Module] = []
        if maps is None:
            *inner, size = hidden_sizes
            self.state_size = read_size = size
            self.representation = normed_mlp(encoder.size, inner, size).append(nn.LayerNorm(size))
            self.dynamics: nn.Module = _FlatDynamics(size, actions, inner)
        else:
            inner, self.state_size = list(hidden_sizes), math.prod(maps)
            self.representation = _on_maps(maps, *(Residual(maps[2]) for _ in range(blocks)))
            self.dynamics = _MapDynamics(maps, actions, blocks)
            reading = [_on_maps(maps, normed(Conv(maps[2], _HEAD_CHANNELS, 1)))]
            read_size = maps[0] * maps[1] * _HEAD_CHANNELS
        self.prediction = nn.Sequential(*reading, *normed_mlp(read_size, inner, sum(self._outputs), 0.0))

    def widen(self, limit: float) -> None:
        """The range of values and rewards, keeping the predictions about as they are."""
        old = self.code.bins.clone()
        self.code.set_limit(limit)
        move_atoms(self.prediction[-1], old, self.code.bins, start=self._outputs[0])  # type: ignore[arg-type]

    def represent(self, observation: Tree) -> Tensor:
        features = self.encoder(observation)
        return self.representation(features.flatten(0, -2)).unflatten(0, features.shape[:-1])

    def advance(self, state: Tensor, action: Tensor) -> Tensor:
        return self.dynamics(state, self.one_hot(action))

    def predict(self, state: Tensor) -> Sequence[Tensor]:
        """The policy's logits, and the codes of the value and of the reward that led to `state`."""
        outputs = self.prediction(state.flatten(0, -2)).unflatten(0, state.shape[:-1])
        return outputs.float().split(self._outputs, -1)

    def forward(self, state: Tensor, action: Tensor) -> Outcome:
        """As the model of a search."""
        state = self.advance(state, action)
        logits, *codes = self.predict(state)
        value, reward = self.code(torch.stack(codes)).unbind()
        return Outcome(state, reward, logits.softmax(-1), value)


class _FlatDynamics(nn.Module):
    def __init__(self, size: int, actions: int, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self.change = normed_mlp(size + actions, hidden_sizes, size)
        self.norm = nn.LayerNorm(size)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        return self.norm(state + self.change(torch.cat([state, action], -1)))


class _MapDynamics(nn.Module):
    """Each action adds maps of its own, which can mark one cell of a board as well as all of a screen."""

    def __init__(self, maps: tuple[int, int, int], actions: int, blocks: int) -> None:
        super().__init__()
        self.action_maps = nn.Linear(actions, math.prod(maps), bias=False)
        self.blocks = _on_maps(maps, *(Residual(maps[2]) for _ in range(blocks)))

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        return self.blocks(state + self.action_maps(action))


def _on_maps(maps: tuple[int, int, int], *layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Unflatten(1, maps), *layers, nn.Flatten())
