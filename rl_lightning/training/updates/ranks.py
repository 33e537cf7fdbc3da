"""Collective operations between the ranks of a run. With one rank they do nothing."""

import time
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_lightning.training.updates.local_sums import LocalSums

Value = TypeVar("Value")


class Ranks:
    """Every rank must make the same calls in the same order."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self.waited_seconds = 0.0
        self._local: LocalSums | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_local": None}

    def close(self) -> None:
        if self._local is not None:
            self._local.close()

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum in place."""
        if self.size > 1:
            started = time.perf_counter()
            if tensor.is_cpu and self._local is None:
                self._local = LocalSums(self.rank, self.size, self.gather)
            if self._local is not None and self._local.takes(tensor):
                self._local.sum(tensor)
            else:
                dist.all_reduce(tensor)
            self.waited_seconds += time.perf_counter() - started
        return tensor

    def gather(self, value: Value) -> list[Value]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def average_buffers(self, module: nn.Module) -> None:
        """Keep statistics such as BatchNorm's from drifting apart.

        Normalisers pool their own, in buffers that are not persistent.
        """
        if self.size == 1:
            return
        buffers = [
            buffer
            for part in module.modules()
            for name, buffer in part.named_buffers(recurse=False)
            if buffer.is_floating_point() and name not in part._non_persistent_buffers_set
        ]
        if buffers:
            means = self.sum(torch.cat([buffer.reshape(-1).double() for buffer in buffers])) / self.size
            for buffer, mean in zip(
                buffers, means.split([buffer.numel() for buffer in buffers]), strict=True
            ):
                buffer.copy_(mean.view_as(buffer))
