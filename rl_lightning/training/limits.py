"""Refuses networks and minibatches that cannot fit in memory, before time is spent on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

from torch import nn

from rl_lightning.core import memory
from rl_lightning.training.algorithm import Algorithm

_BYTES_IN_TRAINING = 16  # A weight, its gradient and Adam's two moments.
_BYTES_PER_UNIT = 8  # A layer's output, and that of its activation.
_TOO_LARGE = ("allocate", "verflow")  # torch has no class for these errors.
_SMALLER_NETWORKS = "Lower hidden_sizes, or the other sizes of the module and its encoder"


@contextmanager
def weights_that_fit(hidden_sizes: Sequence[int] | None, ranks: int | None) -> Iterator[None]:
    """For a block that makes networks. A weight is counted before it is filled, which is what takes time.

    Args:
        ranks: how many on this machine will train them. None if they are only to act.
    """
    room, each = memory.MemoryBudget(ranks or 1), _BYTES_IN_TRAINING if ranks else 4
    # An actor and a critic, or a network and its target. The first layers could take hours to fill.
    planned = 2 * sum(inputs * outputs for inputs, outputs in pairwise([1, *(hidden_sizes or ())]))
    room.require(each * planned, f"hidden_sizes={list(hidden_sizes or ())[:8]}", _SMALLER_NETWORKS)
    counted: set[int] = set()
    total = 0

    def count(layer: nn.Module, name: str, weight: nn.Parameter) -> None:
        nonlocal total
        if id(weight) not in counted and not nn.parameter.is_lazy(weight):
            counted.add(id(weight))
            total += each * weight.numel()
            room.require(total, f"A {type(layer).__name__} of {list(weight.shape)}", _SMALLER_NETWORKS)

    with nn.modules.module.register_module_parameter_registration_hook(count):
        try:
            yield
        except (MemoryError, RuntimeError, TypeError, ValueError) as error:
            if not isinstance(error, MemoryError) and not any(word in str(error) for word in _TOO_LARGE):
                raise
            raise ValueError(
                f"A layer is too large for this machine's memory. {_SMALLER_NETWORKS}."
            ) from error


def require_room_for_minibatches(module: Algorithm) -> None:
    plan, replay = module.source.plan, module.data_needs().replay
    if replay is None:
        setting, steps = getattr(module, "batch_size", None), plan.num_envs * plan.rollout_steps
        rows = min(setting or steps, steps)
    else:
        setting, rows = replay.batch_size, replay.samples_per_update
    per_row = 2 * plan.spec.observation_bytes + 64
    if module.trainer.strategy.root_device.type == "cpu":
        layers = (each for each in module.modules() if isinstance(each, nn.Linear))
        per_row += _BYTES_PER_UNIT * sum(each.out_features for each in layers if each.weight.requires_grad)
    mend = "Lower batch_size" if setting else "Lower num_envs or rollout_steps"
    what = f"batch_size={setting:,}" if setting else f"An update on all {rows:,} steps of a rollout"
    memory.MemoryBudget(module.trainer.num_devices).require(rows * per_row, what, mend)
