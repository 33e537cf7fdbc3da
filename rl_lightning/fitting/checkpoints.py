"""Checkpoint files: written whole or not at all, and read without running any code."""

import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from rl_lightning.core.files import replacing
from rl_lightning.fitting.lightning import pl


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no checkpoint file at {path}.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not look at the checksums.
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"bad checksum in {damaged}")
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} holds Python objects, and loading them could run code. If you trust the file, allow "
            "their classes with torch.serialization.add_safe_globals."
        ) from error
    except (zipfile.BadZipFile, EOFError, RuntimeError) as error:
        raise ValueError(
            f"{path} is cut off, corrupt or not a checkpoint ({error}). Use an earlier snapshot."
        ) from error


def is_local(path: object) -> bool:
    return "://" not in str(path)


class CheckedIO(pl.plugins.TorchCheckpointIO):
    """Gives Lightning's own saving and resuming the guarantees of this file, on local disks."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if not is_local(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        with replacing(Path(path)) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> Any:
        if is_local(path) and weights_only is not False:
            return read_checkpoint(path)
        return super().load_checkpoint(path, map_location, weights_only=weights_only is not False)
