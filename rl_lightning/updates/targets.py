"""Target networks: slow copies of trained ones."""

import copy
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from rl_lightning.compiler.program import Program
from rl_lightning.core.devices import CPU, Inlet

Network = TypeVar("Network", bound=nn.Module)


@torch.no_grad()  # Or a scripted layer's copy would have a graph.
def target_copy(network: Network) -> Network:
    return copy.deepcopy(network).requires_grad_(False)


class TargetUpdate:
    """Moves each target's parameters `tau` of the way to its source's. Buffers are copied outright.

    Args:
        sources: the trained network of each target.
    """

    def __init__(self, sources: Mapping[nn.Module, nn.Module], tau: float, compiled: bool) -> None:
        self._sources = sources
        self.tau = tau
        device = next((weight.device for target in sources for weight in target.parameters()), CPU)
        self._rate = Inlet(np.zeros((), np.float32), device)
        self._program = Program(self._move, compiled=compiled, device=device)

    def __call__(self, times: int = 1) -> None:
        if times:
            self._rate.array[...] = 1 - (1 - self.tau) ** times
            self._rate.send()
            self._program()

    @torch.no_grad()
    def _move(self) -> None:
        for target, source in self._sources.items():
            for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
                slow.copy_(fast) if self.tau == 1 else slow.lerp_(fast, self._rate.tensor.to(slow))
            for slow_buffer, fast_buffer in zip(target.buffers(), source.buffers(), strict=True):
                slow_buffer.copy_(fast_buffer)
