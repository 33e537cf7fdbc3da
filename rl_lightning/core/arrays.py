"""Fields as NumPy arrays by their nested keys, which is how sampling and replay hold them."""

import math
from typing import Any

import numpy as np

Key = tuple[str, ...]
Arrays = dict[Key, np.ndarray]
Forms = dict[Key, tuple[tuple[int, ...], Any]]
"""The shape and dtype of each array."""


def bytes_of(forms: Forms) -> int:
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in forms.values())
