"""Running statistics, kept in buffers so that they are saved and sent with the weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rl_lightning.ops.returns import returns_so_far

SumOverRanks = Callable[[Tensor], Tensor]

_CLIP = 10.0
_EPSILON = 1e-8


class RunningMoments(nn.Module):
    """The mean and variance of all rows seen by all ranks."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        # In float32 the count would stop being exact at 16.7 million steps.
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    @torch.no_grad()
    def update(self, rows: Tensor, sum_over_ranks: SumOverRanks) -> None:
        """Take in `[N, *shape]`. Every rank must call this, with no rows if it has none."""
        offsets = rows.double().reshape(len(rows), self.mean.numel()) - self.mean.reshape(-1)
        sums = torch.stack([torch.ones_like(offsets).sum(0), offsets.sum(0), offsets.square().sum(0)])
        added, first, second = sum_over_ranks(sums).reshape(3, *self.mean.shape)
        total = self.count + added.max()
        if total > 0:
            shift = first / total
            self.variance.copy_(((self.count * self.variance + second) / total - shift.square()).clamp(min=0))
            self.mean += shift
            self.count.copy_(total)

    def deviation(self) -> Tensor:
        return (self.variance + _EPSILON).sqrt().float()

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean.float()) / self.deviation()).clamp(-_CLIP, _CLIP)


class RewardNormalizer(nn.Module):
    """Divides rewards by the spread of the discounted return. Shifting them would change the task."""

    def __init__(self) -> None:
        super().__init__()
        self.moments = RunningMoments(())
        self._carried = torch.zeros(0)

    def forward(
        self, reward: Tensor, first: Tensor, valid: Tensor, gamma: float, sum_over_ranks: SumOverRanks
    ) -> Tensor:
        """Update the statistics with a `[T, B]` rollout, and return its scaled rewards."""
        if self._carried.shape != reward[0].shape:
            self._carried = torch.zeros_like(reward[0])
        returns = returns_so_far(reward, first, gamma, self._carried.to(reward.device))
        self._carried = returns[-1]
        self.moments.update(returns[valid], sum_over_ranks)
        return self.scale(reward)

    def scale(self, reward: Tensor) -> Tensor:
        return (reward / self.moments.deviation()).clamp(-_CLIP, _CLIP)


class RunningSpread(nn.Module):
    """A moving average of the distance from the 5th percentile to the 95th, which outliers do not sway."""

    spread: Tensor
    levels: Tensor

    def __init__(self, rate: float = 0.01) -> None:
        super().__init__()
        self._rate = rate
        self.register_buffer("spread", torch.zeros(()))
        self.register_buffer("levels", torch.tensor([0.05, 0.95]), persistent=False)

    def forward(self, values: Tensor, valid: Tensor) -> Tensor:
        """Take in the valid values, and return the average."""
        ordered = torch.where(valid, values, torch.inf).flatten().sort().values
        low, high = ordered.index_select(0, (self.levels * (valid.sum() - 1) + 0.5).long()).unbind()
        return self.spread.lerp_(high - low, self._rate)
