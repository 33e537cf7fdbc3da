"""What every sampler takes and gives."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rl_lightning.core.contracts import Statistics
from rl_lightning.core.policy import Policy
from rl_lightning.envs.making import EnvMaker

Block = dict[tuple[str, ...], np.ndarray]
"""A collection's fields by their nested keys. Each is `[T, B, ...]`, but the policy's `state`, from before
the first step, is `[1, B, ...]`."""


@dataclass(frozen=True)
class Job:
    """What one rank is to collect."""

    maker: EnvMaker
    num_envs: int
    rollout_steps: int
    seed: int
    max_decorrelation_steps: int = 0
    wait_reset: bool = False
    compiled: bool = False


class Sampler(Protocol):
    def start(self, policy: Policy) -> None:
        """Make the envs and a copy of `policy`."""

    def set_weights(self, policy: Policy) -> None:
        """The next collection acts with the parameters and buffers that `policy` has now."""

    def collect(self) -> tuple[Block, Statistics]:
        """The arrays are overwritten by the next collection."""

    def close(self) -> None:
        """Release everything. Safe at any moment, and more than once."""
