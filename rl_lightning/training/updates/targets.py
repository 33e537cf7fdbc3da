"""Moves target networks after the trained ones."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from rl_lightning.compiler.program import CompiledProgram
from rl_lightning.core.devices import CPU, HostToDevice


class TargetUpdate:
    """Moves each target's parameters `tau` of the way to its source's. Buffers are copied outright.

    Args:
        sources: the trained network of each target.
    """

    def __init__(self, sources: Mapping[nn.Module, nn.Module], tau: float, compiled: bool) -> None:
        self._sources = sources
        self.tau = tau
        device = next((weight.device for target in sources for weight in target.parameters()), CPU)
        self._rate = HostToDevice(np.zeros((), np.float32), device)
        self._program = CompiledProgram(self._move, compiled=compiled, device=device)

    def __call__(self, times: int = 1) -> None:
        if times:
            self._rate.array[...] = 1 - (1 - self.tau) ** times
            self._rate.send()
            self._program()

    @torch.no_grad()
    def _move(self) -> None:
        for target, source in self._sources.items():
            if odd := _names_of_weights(target) ^ _names_of_weights(source):
                raise ValueError(
                    f"Only one of a {type(source).__name__} and its target network has {min(odd)}. "
                    "Make the same change of layers in both."
                )
            # By name, since pruning one of the two reorders its weights, and adds masks.
            tensors = {**dict(source.named_parameters()), **dict(source.named_buffers())}
            for name, slow in target.named_parameters():
                fast = _counterpart(tensors, name)
                slow.copy_(fast) if self.tau == 1 else slow.lerp_(fast, self._rate.tensor.to(slow))
            for name, buffer in target.named_buffers():
                if name in tensors:
                    buffer.copy_(tensors[name])


def _names_of_weights(network: nn.Module) -> set[str]:
    return {name.removesuffix("_orig") for name, _ in network.named_parameters()}


def _counterpart(tensors: Mapping[str, torch.Tensor], name: str) -> torch.Tensor:
    if name in tensors:
        return tensors[name]
    if f"{name}_mask" in tensors:
        return tensors[f"{name}_orig"] * tensors[f"{name}_mask"]
    return tensors[name.removesuffix("_orig")]
