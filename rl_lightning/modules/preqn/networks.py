"""A critic that can say how a step on one sample would move its value of every other."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from rl_lightning.nn import CriticsEncoder, Tree, to_float64

ACTIVATIONS = {"sine": torch.sin, "relu": torch.relu}


class TangentCritic(nn.Module):
    def __init__(
        self, encoder: CriticsEncoder, action_size: int, hidden_sizes: Sequence[int], activation: str
    ) -> None:
        super().__init__()
        self.encoder, self._activation = encoder, activation
        widths = [encoder.size + action_size, *hidden_sizes, 1]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        return self._trace(features, action)[1][-1].float().squeeze(-1)

    def gram(self, observation: Tree, action: Tensor) -> tuple[Tensor, Tensor]:
        """For `[N]` samples, their values and the `[N, N]` products of their gradients, as by `to_float64`.

        A linear layer's gradient is an outer product, so its share takes no gradient per sample. The
        encoder's does, which is N times the work of a backward pass.
        """
        features = self.encoder(observation)
        inputs, outputs = self._trace(features, action)
        value = outputs[-1].squeeze(-1)
        gram = to_float64(value.detach()).new_zeros(len(value), len(value))
        slopes = torch.autograd.grad(value.sum(), outputs, retain_graph=True)
        for given, slope in zip(inputs, slopes, strict=True):
            given, slope = to_float64(given.detach()), to_float64(slope)
            gram += (given @ given.T + 1) * (slope @ slope.T)
        if features.requires_grad:
            weights = [weight for weight in self.encoder.parameters() if weight.requires_grad]
            picks = torch.eye(len(value), device=value.device)
            for rows in torch.autograd.grad(
                value, weights, picks, retain_graph=True, is_grads_batched=True, allow_unused=True
            ):
                if rows is not None:
                    rows = to_float64(rows.reshape(len(value), -1))
                    gram += rows @ rows.T
        return value, gram

    def _trace(self, features: Tensor, action: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """What goes into each linear layer, and what comes out."""
        inputs = [torch.cat([features, action], -1)]
        outputs: list[Tensor] = []
        for layer in self.layers:
            if outputs:
                inputs.append(ACTIVATIONS[self._activation](outputs[-1]))
            outputs.append(layer(inputs[-1]))
        return inputs, outputs
