"""How long a run and its epochs are, from the DataModule's arguments and the Trainer's."""

import math
from typing import NamedTuple

from rl_lightning.training.lightning_package import Trainer, pl

_MOST_DEFAULT_EPOCHS = 100


class Budget(NamedTuple):
    total_steps: int | None
    steps_per_epoch: int
    horizon: int | None


def settle_budget(
    trainer: Trainer,
    total_steps: int | None,
    steps_per_epoch: int | None,
    default: int,
    collection: int,
    shortest_default_epoch: int = 10_000,
    rounds: int = 1,
) -> Budget:
    """
    Args:
        default: the module's budget, for a run with no other limit.
        collection: the env steps of one, over all ranks.
        rounds: the collections in a `training_step`. An epoch's last one may have fewer.
    """
    max_epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
    is_timed = any(
        isinstance(callback, pl.callbacks.Timer) and callback.time_remaining() is not None
        for callback in trainer.callbacks
    )
    if total_steps is None and max_epochs < 0 and trainer.max_steps < 0 and not is_timed:
        total_steps = default
    if steps_per_epoch is None:
        steps_per_epoch = max(shortest_default_epoch, (total_steps or 0) // _MOST_DEFAULT_EPOCHS)

    step, epoch = collection * rounds, max(steps_per_epoch, collection)
    if isinstance(trainer.limit_train_batches, int):
        epoch = min(epoch, trainer.limit_train_batches * step)

    def env_steps_in(training_steps: int) -> int:
        if rounds == 1 or epoch < steps_per_epoch:  # None is cut short.
            return training_steps * step
        epochs, rest = divmod(training_steps, math.ceil(epoch / step))
        return epochs * epoch + rest * step

    least = {
        "min_epochs": (trainer.min_epochs or 0) * epoch,
        "min_steps": env_steps_in(trainer.min_steps or 0),
    }
    for name, steps in least.items():
        if total_steps is not None and steps > math.ceil(total_steps / collection) * collection:
            raise ValueError(f"{name} asks for {steps:,} env steps. Lower it, or raise total_steps to that.")

    limits = [total_steps, max_epochs * epoch, env_steps_in(max(trainer.max_steps, 0))]
    horizon = min((limit for limit in limits if limit is not None and limit > 0), default=None)
    return Budget(total_steps, steps_per_epoch, horizon)
