"""The arguments of `SamplerDataModule` that say where sampling runs, and what they leave to be decided."""

import math
import os
from typing import Any, NamedTuple

import torch

from rl_lightning.core import checks
from rl_lightning.core.contracts import RunPlan
from rl_lightning.envs.maker import EnvFacts
from rl_lightning.samplers.custom import sampler_factory
from rl_lightning.samplers.placement.codes import check_affinity
from rl_lightning.samplers.worker_pool import FaultTolerance

SAMPLERS = ["auto", "serial", "parallel", "batched", "alternating", "ray"]
SERVED = ("batched", "alternating")
"""Those whose workers only step envs."""

# Workers take a second or two to start, and a fraction of a millisecond to meet.
_STEPS_THAT_REPAY_STARTING = 50_000
_QUICK_STEPS_THAT_REPAY_STARTING = 500_000
_STEPS_THAT_REPAY_MEETING = 16
_QUICK_STEPS_THAT_REPAY_MEETING = 256
_RESTARTS_PER_ACTOR = 3
_OWN_IS_SERIAL = "A sampler of your own runs in the learner's process, on the CPU and with no workers"


def check_sampler(name: str, value: Any) -> Any:
    if value is None or (isinstance(value, str) and not set(value) & set(".:")):
        return checks.choice(name, value or "auto", SAMPLERS)
    sampler_factory(value)
    return value


class SamplingArguments(NamedTuple):
    sampler: Any
    num_workers: int | None
    affinity: Any
    sampler_device: Any
    worker_timeout: float | None
    worker_restarts: int | None

    @property
    def is_users_own(self) -> bool:
        return self.sampler not in SAMPLERS

    def check(self) -> None:
        """Refuse those that do not go together."""
        check_affinity(self.affinity)
        for name in ("num_workers", "worker_restarts", "sampler_device") if self.is_users_own else ():
            if getattr(self, name):
                raise ValueError(f"{_OWN_IS_SERIAL}, so leave out {name}.")
        self.device()
        if self.sampler == "serial" and (given := self.num_workers or self.worker_restarts):
            name = "num_workers" if self.num_workers else "worker_restarts"
            raise ValueError(f"sampler='serial' has no workers, but {name}={given}. Drop one of them.")
        if self.sampler == "alternating" and self.num_workers == 1:
            raise ValueError("sampler='alternating' needs a worker for each half. Raise num_workers to 2.")

    def kind(self, is_async: bool) -> str:
        """The sampler, or "auto" if that depends on the env."""
        kind = "serial" if self.num_workers == 0 or self.is_users_own else self.sampler
        if is_async and self.is_users_own:
            raise ValueError(f"{_OWN_IS_SERIAL}, so it cannot overlap with learning. Drop AsyncThrottle.")
        if is_async and kind == "serial":
            raise ValueError(
                "AsyncThrottle needs workers, to sample while the learner trains. Drop it, or drop "
                "sampler='serial' and num_workers=0."
            )
        if kind == "auto" and (is_async or self.num_workers or self.worker_restarts):
            kind = "parallel"
        if kind not in ("auto", "serial") and os.name != "posix":
            raise ValueError("Workers need Linux or macOS. Use sampler='serial', or WSL.")
        return kind

    def count_workers(self, kind: str, plan: RunPlan, facts: EnvFacts, room: int) -> int:
        """From the configuration, never from a clock. 0 means the serial sampler."""
        if facts.width and plan.num_envs % facts.width:
            raise ValueError(
                f"num_envs={plan.num_envs} is no multiple of the vector env's {facts.width} envs."
            )
        units, least = plan.num_envs // facts.unit, self.num_workers or 1 + (kind == "alternating")
        if least > units:
            asked = f"num_workers={least}" if self.num_workers else f"sampler={kind!r}"
            raise ValueError(
                f"{asked} needs at least {least * facts.unit} envs, not {plan.num_envs}. Raise num_envs"
                f"{' or lower num_workers' * bool(self.num_workers)}."
            )
        most = self.num_workers or max(min(units, room), least)
        if kind != "auto":
            return 0 if kind == "serial" else most
        can_help = most > 1 and facts.width is None and os.name == "posix"
        return most if can_help and _repays_workers(plan, facts) else 0

    def tolerance(self, workers: int) -> FaultTolerance:
        if self.worker_restarts is None and self.sampler == "ray":
            return FaultTolerance(self.worker_timeout, _RESTARTS_PER_ACTOR * workers, only_lost=True)
        return FaultTolerance(self.worker_timeout, self.worker_restarts or 0)

    def refuse_device(self) -> ValueError:
        return ValueError(
            f"With sampler={self.sampler!r} the policy acts on the CPU, beside its envs. For "
            "sampler_device, use sampler='batched' or 'alternating', or a TensorEnv."
        )

    def device(self) -> torch.device | None:
        if self.sampler_device is None:
            return None
        if self.sampler not in (*SERVED, "auto", "serial"):
            raise self.refuse_device()
        try:
            return torch.device(self.sampler_device)
        except (RuntimeError, TypeError):
            raise ValueError(
                f"sampler_device must be a device such as 'cpu' or 'cuda:1', not {self.sampler_device!r}."
            ) from None


def _repays_workers(plan: RunPlan, facts: EnvFacts) -> bool:
    steps = plan.horizon or math.inf
    collection = plan.num_envs * plan.rollout_steps
    if not facts.is_quick:
        return steps >= _STEPS_THAT_REPAY_STARTING and collection >= _STEPS_THAT_REPAY_MEETING
    return steps >= _QUICK_STEPS_THAT_REPAY_STARTING and collection >= _QUICK_STEPS_THAT_REPAY_MEETING
