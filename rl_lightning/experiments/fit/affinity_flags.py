"""The arguments that an affinity code implies."""

from typing import Any

from jsonargparse import Namespace

from rl_lightning.callbacks import AsyncThrottle
from rl_lightning.samplers.placement.codes import AffinityCode, check_affinity
from rl_lightning.training.lightning_package import pl


def follow_code(config: Namespace) -> None:
    """Only where the user has left the default. What then still disagrees is refused at setup."""
    trainer, data = config.trainer, config.data
    if not isinstance(code := check_affinity(data.affinity), AffinityCode):
        return
    if trainer.accelerator == "auto":
        trainer.accelerator = "gpu" if code.gpus else "cpu"
    if trainer.devices == "auto":
        trainer.devices = code.gpus or code.ranks or 1
    if data.sampler == "auto" and (code.alternates or code.sampler_gpus):
        data.sampler = "alternating" if code.alternates else "batched"


def callbacks_of_code(affinity: Any, given: list[pl.Callback]) -> list[pl.Callback]:
    is_async = isinstance(code := check_affinity(affinity), AffinityCode) and code.is_async
    return (
        [AsyncThrottle()] if is_async and not any(isinstance(each, AsyncThrottle) for each in given) else []
    )
