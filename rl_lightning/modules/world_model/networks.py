"""Networks that predict the next observation from a memory of those before and of the actions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning.nn import (
    Conv,
    ConvGRUCore,
    LSTMCore,
    MapDecoder,
    MapEncoder,
    ObservationDecoder,
    ObservationEncoder,
    State,
    Tree,
    default_decoder,
    gaussian_kl,
    normed,
    normed_mlp,
)


class Predictor(nn.Module):
    """Its state's `hidden` part, after an observation and an action, is what the next one is read from."""

    def __init__(self, encoder: ObservationEncoder, core: Any, decoder: ObservationDecoder) -> None:
        super().__init__()
        self.encoder, self.core, self.decoder = encoder, core, decoder

    def forward(self, observation: Tree, action: Tensor, first: Tensor, state: State) -> State:
        """The state after each of `[T, B]` steps, as `LSTMCore` gives it."""
        return self.core(torch.cat([self.encoder(observation), action], -1), first, state)

    def losses(self, hidden: Tensor, successor: Tree) -> dict[str, Tensor]:
        """For each step."""
        return {"observation": self.decoder.loss(hidden, successor)}

    def successor(self, hidden: Tensor) -> Tree:
        return self.decoder(hidden)


class VariationalPredictor(Predictor):
    """A Gaussian latent says what chance does next (Denton and Fergus 2018, arXiv:1802.07687).

    It is learned from a posterior, which sees the next observation, and drawn from a prior, which does not.
    """

    def __init__(
        self,
        encoder: ObservationEncoder,
        core: LSTMCore,
        decoder: ObservationDecoder,
        latents: int,
        width: int,
    ) -> None:
        super().__init__(encoder, core, decoder)
        self.prior = normed_mlp(core.size, [width], 2 * latents)
        self.posterior = normed_mlp(core.size + encoder.size, [width], 2 * latents)

    def losses(self, hidden: Tensor, successor: Tree) -> dict[str, Tensor]:
        posterior = self.posterior(torch.cat([hidden, self.encoder(successor)], -1)).float().chunk(2, -1)
        return {
            "observation": self.decoder.loss(_with_draw(hidden, *posterior), successor),
            "kl": gaussian_kl(*posterior, *self.prior(hidden).float().chunk(2, -1)).sum(-1),
        }

    def successor(self, hidden: Tensor) -> Tree:
        return self.decoder(_with_draw(hidden, *self.prior(hidden).float().chunk(2, -1)))


def _with_draw(hidden: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    return torch.cat([hidden, mean + log_std.exp() * torch.randn_like(mean)], -1)


def lstm_predictor(
    encoder: ObservationEncoder,
    actions: int,
    size: int,
    latents: int,
    hidden_sizes: Sequence[int],
    channels: int,
) -> Predictor:
    """Variational if it has `latents`."""
    core = LSTMCore(encoder.size + actions, size)
    decoder = default_decoder(encoder, size + latents, hidden_sizes, channels)
    if not latents:
        return Predictor(encoder, core, decoder)
    return VariationalPredictor(encoder, core, decoder, latents, hidden_sizes[0])


def convolutional_predictor(encoder: ObservationEncoder, actions: int) -> Predictor:
    maps = encoder.network
    assert isinstance(maps, MapEncoder)
    channels = maps.shape[2]
    reading = nn.Sequential(
        nn.Unflatten(1, maps.shape),
        normed(Conv(channels, channels, 1)),
        Conv(channels, maps.levels[-1][2], 1),
        nn.Flatten(),
        MapDecoder(maps.grid, maps.levels),
    )
    return Predictor(
        encoder, ConvGRUCore(maps.shape, actions), ObservationDecoder(encoder, [lambda _: reading])
    )
