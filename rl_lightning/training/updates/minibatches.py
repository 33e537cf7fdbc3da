"""Which columns of a batch each update sees."""

import numpy as np
import torch


def shuffled_columns(width: int, size: int) -> np.ndarray:
    """One epoch over `width` columns, as rows of `size` indices in the form that `Update.step` takes.

    A short last row is padded with other columns, written as negative indices so that they are masked. All
    minibatches then have one shape, and none is too small for BatchNorm.
    """
    size = min(size, width)
    order = torch.randperm(width, device="cpu").numpy()
    return np.concatenate([order, order[: -width % size] - width]).reshape(-1, size)
