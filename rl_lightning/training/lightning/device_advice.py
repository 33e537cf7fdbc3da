"""Tells the user when a run is too small for the GPU, which `Trainer()` takes wherever it finds one."""

from typing import Any

from torch import nn

from rl_lightning.core.notices import logger

# Weights times rows of a minibatch. A rule of thumb, not measured on a GPU: below it, launching an update's
# hundreds of operations should cost more than a CPU needs to compute them.
_LEAST_WORK_FOR_A_GPU = 50_000_000


def advise_on_device(module: Any) -> None:
    if module.device.type == "cpu" or not module.trainer.is_global_zero:
        return
    if any(isinstance(part, nn.modules.conv._ConvNd) for part in module.modules()):
        return  # It uses each weight all over a picture, so their number says little.
    weights, rows = sum(weight.numel() for weight in module.parameters()), _minibatch_rows(module)
    if weights * rows < _LEAST_WORK_FOR_A_GPU:
        logger.info(
            f"Training on {module.device}. For networks this small ({weights:,} weights, {rows:,} steps a "
            'minibatch), Trainer(accelerator="cpu") is faster as a rule.'
        )


def _minibatch_rows(module: Any) -> int:
    if (replay := module.data_needs().replay) is not None:
        return replay.samples_per_update
    rollout = module.source.plan.rollout_steps * module.source.plan.num_envs
    return min(getattr(module, "batch_size", None) or rollout, rollout)
