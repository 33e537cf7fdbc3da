"""How critics read the observations that no policy may."""

import torch
from torch import Tensor, nn

from rl_lightning.core.spaces import Tree
from rl_lightning.nn.observations import ObservationEncoder


def with_privileged(features: Tensor, privileged: ObservationEncoder | None, observation: Tree) -> Tensor:
    """`features`, followed by those of the observation's privileged leaves if it has any."""
    return features if privileged is None else torch.cat([features, privileged(observation)], -1)


class WholeEncoder(nn.Module):
    """The features of what the policy sees too, followed by those of the privileged leaves."""

    def __init__(self, public: ObservationEncoder, privileged: ObservationEncoder) -> None:
        super().__init__()
        self.public, self.privileged = public, privileged
        self.size = public.size + privileged.size

    def forward(self, observation: Tree) -> Tensor:
        return with_privileged(self.public(observation), self.privileged, observation)


CriticsEncoder = ObservationEncoder | WholeEncoder
