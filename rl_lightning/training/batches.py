"""From NumPy arrays or tensors to the TensorDicts that modules get, and back."""

import torch
from tensordict import TensorDict

from rl_lightning.core import devices
from rl_lightning.core.arrays import Arrays
from rl_lightning.core.tensor_fields import ArraysOrTensors, Tensors, copy_fields, holds_tensors, to_host


def to_batch(fields: ArraysOrTensors) -> TensorDict:
    """A copy, since a sampler writes into the same memory again. Tensors stay on their device."""
    if holds_tensors(fields):
        return as_batch(_copied(fields, fields["valid",].device))
    return as_batch({key: torch.from_numpy(array.copy()) for key, array in fields.items()})


def as_batch(fields: Tensors) -> TensorDict:
    """With no copy. A field that is given for one row only, such as `state`, shows in every row."""
    leading = fields["valid",].shape
    spread = {key: field.expand(*leading, *field.shape[2:]) for key, field in fields.items()}
    return TensorDict(spread, batch_size=leading)


def to_tensors(batch: TensorDict) -> Tensors:
    fields = batch.items(include_nested=True, leaves_only=True)
    return {(key,) if isinstance(key, str) else key: field.detach() for key, field in fields}


def to_arrays(batch: TensorDict) -> Arrays:
    return to_host(to_tensors(batch))


class Staging:
    """One `batch` that is refilled in place. Making a TensorDict would cost more than a small update."""

    def __init__(self, example: ArraysOrTensors, device: torch.device) -> None:
        self.takes_tensors = holds_tensors(example)
        self._tensors = _copied({key: torch.as_tensor(each) for key, each in example.items()}, device)
        is_shared = devices.shares_memory(device) and not self.takes_tensors
        self._arrays = {key: each.numpy() for key, each in self._tensors.items() if is_shared}
        self.batch = as_batch(self._tensors)

    def fill(self, fields: ArraysOrTensors) -> None:
        if self._arrays:
            for key, target in self._arrays.items():
                target[...] = fields[key]
        elif self.takes_tensors:
            copy_fields(self._tensors, fields)
        else:
            for key, tensor in self._tensors.items():
                devices.upload(tensor, fields[key])


def _copied(fields: Tensors, device: torch.device) -> Tensors:
    copies = {key: torch.empty(each.shape, dtype=each.dtype, device=device) for key, each in fields.items()}
    copy_fields(copies, fields)
    return copies
