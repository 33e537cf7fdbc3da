"""Whether a run is compiled, and which threads its updates then use."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from rl_lightning.compiler.team import team_of
from rl_lightning.compiler.toolchain import compiler_problem
from rl_lightning.core.notices import logger
from rl_lightning.core.threads import one_thread
from rl_lightning.fitting.lightning import pl
from rl_lightning.updates.update import Update

# Building takes a second or two, and saves a few milliseconds an update.
_UPDATES_THAT_REPAY_COMPILING = 1000


def decide_on_compiling(
    setting: bool | str, planned_updates: float, trainer: pl.Trainer, device: torch.device
) -> bool:
    """From the configuration alone, never from a clock, so that a seed stays reproducible."""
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


@contextmanager
def threads_for(updates: Sequence[Update]) -> Iterator[None]:
    """PyTorch's threads, or for native updates as many of our own. The two would fight over the cores."""
    if not all(update.is_native for update in updates):
        yield
        return
    threads = torch.get_num_threads() if any(update.uses_team for update in updates) else 1
    with one_thread(), team_of(threads):
        yield
