"""Whether a run is compiled. It follows from the configuration, so that a seed stays reproducible."""

import torch

from rl_lightning.compiler.toolchain import compiler_problem
from rl_lightning.core.notices import logger
from rl_lightning.fitting.lightning import pl

# Building takes a second or two, and saves a few milliseconds an update.
_UPDATES_THAT_REPAY_COMPILING = 1000


def decide_on_compiling(
    setting: bool | str, planned_updates: float, trainer: pl.Trainer, device: torch.device
) -> bool:
    if not setting or (setting == "auto" and planned_updates < _UPDATES_THAT_REPAY_COMPILING):
        return False
    if device.type != "cpu" or trainer.precision != "32-true" or torch.is_anomaly_enabled():
        problem: str | None = "compiling needs a CPU, full precision and no anomaly detection"
    else:
        problem = compiler_problem()
    if trainer.is_global_zero:
        if problem:
            logger.warning(f"The update runs eagerly, because {problem}.")
        else:
            logger.info("Compiling the update and the policy. This takes a few seconds, and is cached.")
    return problem is None
