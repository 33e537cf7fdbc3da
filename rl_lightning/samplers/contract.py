"""What every sampler takes and gives."""

from dataclasses import dataclass
from typing import Protocol

from rl_lightning.core.arrays import Arrays
from rl_lightning.core.contracts import Statistics
from rl_lightning.core.policy import Policy
from rl_lightning.envs.making import EnvMaker

Block = Arrays
"""A collection's fields. Each is `[T, B, ...]`. The policy's `state` is from before the step, and unless the
job is for replay it is `[1, B, ...]`."""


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
    for_replay: bool = False
    """Adds `next_action_mask`, and leaves out the previous action and reward, which replay can look up."""
    rank: int = 0
    ranks: int = 1


class Sampler(Protocol):
    def start(self, policy: Policy) -> None:
        """Make the envs and a copy of `policy`."""

    def set_weights(self, policy: Policy | None) -> None:
        """The next collection acts with the parameters and buffers that `policy` has now.

        None reads the tensors of the last call again, which is quicker than finding them.
        """

    def collect(self) -> tuple[Block, Statistics]:
        """The arrays are overwritten by the next collection."""

    def close(self) -> None:
        """Release everything. Safe at any moment, and more than once."""
