"""The replay of the ATC addon."""

import torch
from tensordict import TensorDict
from torch import Tensor

_EPISODE = 2**32


class RecentFrames:
    """A ring of `[T, B]` observations on the CPU. Stamps count up in an episode, and jump between."""

    def __init__(self, capacity: int, delta: int) -> None:
        self._capacity, self._delta, self._rows = capacity, delta, 0

    def add(self, batch: TensorDict) -> None:
        first, valid, frames = batch["first"].cpu(), batch["valid"].cpu(), batch.select("observation").cpu()
        if not self._rows:
            length = max(self._capacity // batch.shape[1], self._delta + 1)
            self._frames = frames[0].expand(length, batch.shape[1]).clone().contiguous()
            self._stamps = torch.full(self._frames.shape, -_EPISODE)
            self._rewards = torch.zeros(self._frames.shape)
            self._latest = torch.zeros(batch.shape[1], dtype=torch.int64)
        stamps = self._latest + (valid * (1 + _EPISODE * first)).cumsum(0)
        kept = slice(-len(self._stamps), None)
        places = ((self._rows + torch.arange(len(batch))) % len(self._stamps))[kept]
        self._frames[places], self._stamps[places] = frames[kept], stamps.where(valid, -_EPISODE)[kept]
        self._rewards[places] = batch.get("env_reward", batch["reward"])[kept].abs().float().cpu()
        self._latest, self._rows = stamps[-1], self._rows + len(batch)

    def starts(self) -> Tensor:
        """The `[N, 2]` places that have a partner."""
        return (self._stamps.roll(-self._delta, 0) == self._stamps + self._delta).nonzero()

    def rewards_after(self, starts: Tensor, steps: int, gamma: float) -> Tensor:
        """The discounted sum of the sizes of up to `steps` rewards, as far as each episode is held."""
        ahead = torch.arange(min(steps, len(self._stamps)))
        row, column = starts.T[:, :, None]
        rows = (row + ahead) % len(self._stamps)
        follows = self._stamps[rows, column] == self._stamps[row, column] + ahead
        return (self._rewards[rows, column] * follows * gamma**ahead).sum(1)

    def pairs(self, starts: Tensor) -> TensorDict:
        row, column = starts.T[:, None]
        sides = {"earlier": row, "later": (row + self._delta) % len(self._stamps)}
        return TensorDict(
            {name: self._frames[rows, column]["observation"] for name, rows in sides.items()}, row.shape
        )
