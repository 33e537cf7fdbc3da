"""Scores and `info` of envs on tensors, added up on their device and read only now and then."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rl_lightning.core.contracts import Statistics
from rl_lightning.envs.tensors.batch import numbers_in


class EpisodeLog:
    """`note` works in place, so it can be compiled. It has room for `capacity` steps between two `take`s."""

    def __init__(self, size: int, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self._size = size
        precise = torch.float32 if device.type == "mps" else torch.float64
        self.score = torch.zeros(size, dtype=precise, device=device)
        self.length = torch.zeros(size, dtype=torch.int64, device=device)
        self._scores, self._lengths = (each.repeat(capacity, 1) for each in (self.score, self.length))
        self._row = torch.zeros(1, dtype=torch.int64, device=device)
        self._info: dict[tuple[str, ...], Tensor] = {}
        self._plain_info: dict[str, list[float]] = {}

    def note(self, reward: Tensor, has_ended: Tensor, valid: Tensor) -> None:
        self.score.add_(reward)
        self.length.add_(valid)
        self._scores.index_copy_(0, self._row, self.score[None])
        self._lengths.index_copy_(0, self._row, (self.length * has_ended)[None])
        self._row.add_(1)
        self.score.masked_fill_(has_ended, 0)
        self.length.masked_fill_(has_ended, 0)

    def note_info(self, info: Mapping[str, Any], has_ended: Tensor, valid: Tensor) -> None:
        columns = {}
        for name, values in numbers_in(info, self._size):
            if isinstance(values, Tensor):
                columns[name] = values.to(valid.device, torch.float32).expand(self._size)
            elif math.isfinite(values):
                entry = self._plain_info.setdefault(name, [0.0, 0])
                entry[:] = entry[0] + values * self._size, entry[1] + self._size
        if columns:
            table = torch.stack(list(columns.values()))
            counts = torch.stack([valid, has_ended])[:, None] & (table * 0 == 0)
            sums = torch.stack([torch.where(counts, table, 0.0).sum(-1), counts.sum(-1).float()], -1)
            if (names := tuple(columns)) not in self._info:
                self._info[names] = torch.zeros_like(sums, dtype=self.score.dtype)
            self._info[names].add_(sums)

    def take(self, steps: int) -> Statistics:
        """What the `steps` since the last call have brought."""
        lengths, scores = self._lengths[:steps].cpu(), self._scores[:steps].cpu()
        returns = scores[has_ended := lengths > 0].tolist()
        info, self._plain_info = self._plain_info, {}
        statistics = Statistics(returns, lengths[has_ended].tolist(), info, inner_returns=list(returns))
        for names, totals in self._info.items():
            for prefix, entries in zip(("", "final/"), totals.tolist(), strict=True):
                found = {prefix + name: entry for name, entry in zip(names, entries, strict=True) if entry[1]}
                statistics.absorb(Statistics(info=found))
            totals.zero_()
        self._row.zero_()
        return statistics
