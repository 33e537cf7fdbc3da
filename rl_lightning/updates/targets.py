"""Target networks: slow copies of trained ones."""

import copy
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import nn

from rl_lightning.compiler.program import Program

Network = TypeVar("Network", bound=nn.Module)


def target_copy(network: Network) -> Network:
    return copy.deepcopy(network).requires_grad_(False)


class TargetUpdate:
    """Moves each target's parameters `tau` of the way to its source's. Buffers are copied outright.

    Args:
        sources: the trained network of each target.
    """

    def __init__(self, sources: Mapping[nn.Module, nn.Module], tau: float, compiled: bool) -> None:
        self._sources = sources
        self._tau = tau
        self._rate = torch.zeros(())
        self._rate_array = self._rate.numpy()
        owner = nn.ModuleList([*sources, *sources.values()])
        self._program = Program(self._move, owner, compiled=compiled, audited=False)
        self.check_tensors = self._program.check_tensors

    def __call__(self, times: int = 1) -> None:
        if times:
            self._rate_array[...] = 1 - (1 - self._tau) ** times
            self._program()

    @torch.no_grad()
    def _move(self) -> None:
        for target, source in self._sources.items():
            for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
                slow.copy_(fast) if self._tau == 1 else slow.lerp_(fast, self._rate.to(slow))
            for slow_buffer, fast_buffer in zip(target.buffers(), source.buffers(), strict=True):
                slow_buffer.copy_(fast_buffer)
