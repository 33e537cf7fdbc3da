"""How a module and a DataModule meet, without either importing the other."""

from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from rl_lightning.core.policy import Policy
from rl_lightning.core.specs import Spec


@dataclass(frozen=True)
class DataNeeds:
    """A module's recommended data. A DataModule's own arguments take precedence."""

    env: str
    num_envs: int
    rollout_steps: int
    total_steps: int


@dataclass(frozen=True)
class RunPlan:
    """What a DataModule has settled for one call of `fit`, `validate` or `test`."""

    spec: Spec
    seed: int
    seed_is_chosen: bool
    """Whether the user gave the seed, which then replaces a trained module's evaluation seed too."""
    num_envs: int
    rollout_steps: int
    total_steps: int | None
    """The DataModule's budget, or None where only the Trainer limits the run."""
    steps_per_epoch: int
    horizon: int | None
    """The env step at which the first limit falls, or None where it cannot be known."""
    task: dict[str, Any] | None
    """The env's id and arguments, if a checkpoint can hold them."""


@dataclass
class Statistics:
    """What happened in the envs over some period."""

    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    info: dict[str, list[float]] = field(default_factory=dict)
    """The sum and the count of each numeric `info` key."""
    sampling_seconds: float = 0.0

    def absorb(self, other: "Statistics") -> None:
        self.returns += other.returns
        self.lengths += other.lengths
        self.sampling_seconds += other.sampling_seconds
        for key, (total, count) in other.info.items():
            entry = self.info.setdefault(key, [0.0, 0])
            entry[0] += total
            entry[1] += count


class Source(Protocol):
    """A DataModule, as a module sees it."""

    plan: RunPlan

    def take_statistics(self) -> Statistics:
        """This rank's statistics since the last call."""


@runtime_checkable
class Learner(Protocol):
    """A module, as a DataModule sees it."""

    env_steps: int
    task: dict[str, Any] | None
    compiles: bool

    def data_needs(self) -> DataNeeds: ...

    def acting_policy(self) -> Policy: ...

    def bind(self, source: Source) -> None:
        """Build the networks for `source.plan`, and keep `source` for the run."""
