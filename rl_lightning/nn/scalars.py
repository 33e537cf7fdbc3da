"""How a network's outputs stand for a reward or a value."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rl_lightning.nn.functional.losses import two_hot_cross_entropy

Transform = Callable[[Tensor], Tensor]


class ScalarCode(nn.Module):
    """The logits of `size` evenly spaced bins from `-limit` to `limit`, or with a `size` of 1 the number.

    Args:
        shrink: is applied to numbers before they are learned.
        grow: its inverse.
    """

    bins: Tensor

    def __init__(self, size: int, limit: float, shrink: Transform, grow: Transform) -> None:
        super().__init__()
        self.size = size
        self.limit = limit
        self._shrink, self._grow = shrink, grow
        self.register_buffer("bins", torch.linspace(-limit, limit, size), persistent=False)

    def set_limit(self, limit: float) -> None:
        self.limit = limit
        self.bins.copy_(torch.linspace(-limit, limit, self.size))

    def reach(self, *targets: Tensor) -> Tensor:
        """The least `limit` that covers them."""
        return self._shrink(torch.cat([each.detach().flatten() for each in targets]).abs().amax())

    def forward(self, outputs: Tensor) -> Tensor:
        """From `[..., size]` to `[...]`."""
        outputs = outputs.float()
        return self._grow(outputs[..., 0] if self.size == 1 else (outputs.softmax(-1) * self.bins).sum(-1))

    def loss(self, outputs: Tensor, *targets: Tensor) -> Tensor:
        """For each element, summed over the targets."""
        outputs, shrunk = outputs.float(), [self._shrink(target.detach()) for target in targets]
        if self.size == 1:
            losses = [(outputs[..., 0] - target).square() for target in shrunk]
        else:
            log_probs = outputs.log_softmax(-1)
            losses = [two_hot_cross_entropy(log_probs, target, self.limit) for target in shrunk]
        return sum(losses[1:], losses[0])
