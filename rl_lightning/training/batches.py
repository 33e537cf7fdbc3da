"""From NumPy arrays to the TensorDicts that modules get, and back."""

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import devices
from rl_lightning.core.arrays import Arrays, Key


def to_batch(arrays: Arrays) -> TensorDict:
    """A copy, since a sampler writes into the same arrays again."""
    return _spread({key: torch.from_numpy(array.copy()) for key, array in arrays.items()})


def to_arrays(batch: TensorDict) -> Arrays:
    fields = batch.items(include_nested=True, leaves_only=True)
    return {(key,) if isinstance(key, str) else key: field.detach().cpu().numpy() for key, field in fields}


class Staging:
    """One `batch` that is refilled in place. Making a TensorDict would cost more than a small update."""

    def __init__(self, example: Arrays, device: torch.device) -> None:
        self._tensors = {
            key: torch.tensor(array, device=device).contiguous() for key, array in example.items()
        }
        is_shared = devices.shares_memory(device)
        self._arrays = {key: each.numpy() for key, each in self._tensors.items() if is_shared}
        self.batch = _spread(self._tensors)

    def fill(self, arrays: Arrays) -> None:
        if self._arrays:
            for key, target in self._arrays.items():
                target[...] = arrays[key]
        else:
            for key, tensor in self._tensors.items():
                devices.upload(tensor, arrays[key])


def _spread(fields: dict[Key, Tensor]) -> TensorDict:
    """A field that is given for one row only, such as `state`, shows in every row."""
    leading = fields["valid",].shape
    spread = {key: field.expand(*leading, *field.shape[2:]) for key, field in fields.items()}
    return TensorDict(spread, batch_size=leading)
