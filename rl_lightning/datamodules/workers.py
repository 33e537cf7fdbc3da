"""How many workers a run gets. It follows from the configuration, never from a clock."""

import math
import os

from rl_lightning.core.contracts import RunPlan
from rl_lightning.envs.making import EnvFacts

# Workers take a second or two to start, and a fraction of a millisecond to meet.
_STEPS_THAT_REPAY_STARTING = 50_000
_QUICK_STEPS_THAT_REPAY_STARTING = 500_000
_STEPS_THAT_REPAY_MEETING = 16
_QUICK_STEPS_THAT_REPAY_MEETING = 256


def count_workers(sampler: str, asked: int | None, plan: RunPlan, facts: EnvFacts, cpus: int) -> int:
    """0 means the serial sampler. `cpus` is one rank's share."""
    if facts.width and plan.num_envs % facts.width:
        raise ValueError(f"num_envs={plan.num_envs} is no multiple of the vector env's {facts.width} envs.")
    units = plan.num_envs // facts.unit
    if asked is not None:
        if asked > units:
            raise ValueError(
                f"num_workers={asked} needs at least {asked * facts.unit} envs, not {plan.num_envs}. "
                "Raise num_envs or lower num_workers."
            )
        return asked
    most = min(units, max(cpus, 1))
    if sampler != "auto":
        return most if sampler == "parallel" else 0
    can_help = most > 1 and facts.width is None and os.name == "posix"
    return most if can_help and _repays_workers(plan, facts) else 0


def _repays_workers(plan: RunPlan, facts: EnvFacts) -> bool:
    steps = plan.horizon or math.inf
    collection = plan.num_envs * plan.rollout_steps
    if not facts.is_quick:
        return steps >= _STEPS_THAT_REPAY_STARTING and collection >= _STEPS_THAT_REPAY_MEETING
    return steps >= _QUICK_STEPS_THAT_REPAY_STARTING and collection >= _QUICK_STEPS_THAT_REPAY_MEETING
