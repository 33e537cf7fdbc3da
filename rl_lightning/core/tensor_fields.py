"""Fields as tensors by their nested keys, which is how an env on a device and its replay hold them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.arrays import Arrays, Forms, Key

Tensors = dict[Key, Tensor]
ArraysOrTensors = dict[Key, Any]
"""All of one kind or all of the other."""


def holds_tensors(fields: ArraysOrTensors) -> bool:
    return isinstance(fields["valid",], Tensor)


def to_host(tensors: Tensors) -> Arrays:
    return {key: tensor.cpu().numpy() for key, tensor in tensors.items()}


def zeros_of(forms: Forms, device: torch.device) -> Tensors:
    return {
        key: torch.zeros(shape, dtype=torch.from_numpy(np.empty(0, dtype)).dtype, device=device)
        for key, (shape, dtype) in forms.items()
    }


def form_of(rows: np.ndarray | Tensor) -> tuple[tuple[int, ...], np.dtype]:
    """Of one step of a `[T, B]` field."""
    example = torch.empty(0, dtype=rows.dtype).numpy() if isinstance(rows, Tensor) else rows
    return tuple(rows.shape[2:]), example.dtype


def copy_fields(targets: Tensors, sources: Mapping[Key, Tensor]) -> None:
    """With one kernel launch for each dtype, and not for each field."""
    by_dtype = defaultdict(list)
    for key, target in targets.items():
        if target.numel():
            by_dtype[target.dtype].append(key)
    for keys in by_dtype.values():
        torch._foreach_copy_([targets[key] for key in keys], [sources[key] for key in keys])
