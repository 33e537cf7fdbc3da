"""What a run on a `TensorEnv` keeps in its checkpoints, so that it goes on exactly where it stopped."""

from typing import Any

from torch import Tensor, nn

from rl_lightning.core.contracts import Learner, RunPlan
from rl_lightning.core.log import logger
from rl_lightning.samplers.on_tensors import TensorSampler

Record = dict[str, Any]
"""Of one rank."""


def record_of(sampler: TensorSampler, learner: Learner, plan: RunPlan, seed: int) -> Record:
    return {
        "env_steps": learner.env_steps,
        "seed": seed,
        "task": plan.task,
        "envs": sampler.state(),
        "carried": {key: _stored(getattr(*place)) for key, place in _carried(learner).items()},
    }


def own_record(records: list[Record], learner: Learner, rank: int, ranks: int) -> Record | None:
    """That of this rank, if they are from the very step that the learner is at."""
    if not records or records[0]["env_steps"] != learner.env_steps:
        return None
    if len(records) != ranks:
        _say_why_not(f"the checkpoint has {len(records)} ranks, and this run {ranks}", rank)
        return None
    return records[rank]


def restore(record: Record, sampler: TensorSampler, learner: Learner, plan: RunPlan, rank: int) -> bool:
    if record["task"] != plan.task or not sampler.restore(record["envs"]):
        _say_why_not("the checkpoint's are other envs, or another number of them", rank)
        return False
    for key, (part, name) in _carried(learner).items():
        own, stored = getattr(part, name), record["carried"].get(key)
        if stored is not None:
            setattr(part, name, stored.to(own.device, copy=True) if isinstance(own, Tensor) else stored)
    return True


def _carried(learner: Any) -> dict[str, tuple[nn.Module, str]]:
    """The attributes that any part of the module lists as `carried_over`, by their paths."""
    return {
        f"{path}.{name}": (part, name)
        for path, part in learner.named_modules()
        for name in getattr(part, "carried_over", ())
    }


def _stored(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value


def _say_why_not(reason: str, rank: int) -> None:
    if not rank:
        logger.info(f"The envs start new episodes, since {reason}.")
