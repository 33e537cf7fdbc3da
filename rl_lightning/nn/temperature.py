"""The weight of entropy against reward, tuned towards a target (Haarnoja et al. 2018, arXiv:1812.05905)."""

import math

import torch
from torch import Tensor, nn


class Temperature(nn.Module):
    """An `ActorCriticModule` gives its weight to the actor's optimiser."""

    def __init__(self, start: float = 1.0) -> None:
        super().__init__()
        self.log_temperature = nn.Parameter(torch.tensor(math.log(start)))

    def forward(self) -> Tensor:
        """Its value, with no gradient."""
        return self.log_temperature.detach().exp()

    def restart(self, start: float) -> None:
        self.log_temperature.detach().fill_(math.log(start))

    def losses(self, entropy: Tensor, target: Tensor | float) -> dict[str, Tensor]:
        """For the actor's terms, given the policy's mean entropy."""
        return {
            "temperature": self.log_temperature * (entropy.detach() - target),
            "train/temperature": self(),
        }
