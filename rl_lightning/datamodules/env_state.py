"""What a run on a `TensorEnv` keeps in its checkpoints, so that it goes on exactly where it stopped."""

from typing import Any

from torch import Tensor, nn

from rl_lightning.core.contracts import Learner, RunPlan
from rl_lightning.core.log import logger
from rl_lightning.nn.normalizers import RewardNormalizer
from rl_lightning.samplers.on_tensors import TensorSampler

Record = dict[str, Any]
"""Of one rank."""


def record_of(sampler: TensorSampler, learner: Learner, plan: RunPlan, seed: int) -> Record:
    return {
        "env_steps": learner.env_steps,
        "seed": seed,
        "task": plan.task,
        "envs": sampler.state(),
        "returns": {name: each.carried.to("cpu", copy=True) for name, each in _normalizers(learner).items()},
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
    returns: dict[str, Tensor] = record["returns"]
    for name, normalizer in _normalizers(learner).items():
        normalizer.carried = returns.get(name, normalizer.carried)
    return True


def _normalizers(learner: Any) -> dict[str, RewardNormalizer]:
    parts = learner.named_modules() if isinstance(learner, nn.Module) else ()
    return {name: part for name, part in parts if isinstance(part, RewardNormalizer)}


def _say_why_not(reason: str, rank: int) -> None:
    if not rank:
        logger.info(f"The envs start new episodes, since {reason}.")
