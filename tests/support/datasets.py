"""Small data sets, written and read back."""

import os
from pathlib import Path

import h5py
import numpy as np

from rl_lightning import OfflineDataModule
from rl_lightning.data.datasets.combined import CombinedDataset


def stored(path="set", **settings):
    return OfflineDataModule(path, **{"total_steps": 40, "steps_per_epoch": 20, "seed": 0} | settings)


def read(path):
    corpus = CombinedDataset([Path(path)])
    try:
        pieces = list(corpus.pieces(corpus.episodes))
    finally:
        corpus.close()
    return {"/".join(key): np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}


def arrays(**changes):
    """Episodes of three steps that terminate, of two that time out, and of two that break off."""
    usual = {
        "observations": np.arange(7, dtype="f")[:, None],
        "actions": np.linspace(-1, 1, 7)[:, None],
        "rewards": np.arange(7) / 2,
        "terminals": np.arange(7) == 2,
        "timeouts": np.arange(7) == 4,
    }
    return {name: values for name, values in (usual | changes).items() if values is not None}


def save(path, fields):
    if path.endswith(".npz"):
        (np.savez_compressed if "packed" in path else np.savez)(path, **fields)
    else:
        with h5py.File(path, "w") as file:
            file.update(fields)
    return path


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)
