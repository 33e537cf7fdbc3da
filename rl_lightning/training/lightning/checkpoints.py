"""Checkpoint files: where they go, written whole or not at all, and read without running any code."""

import contextlib
import io
import os
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import fsspec
import torch

from rl_lightning.core.files import replacing
from rl_lightning.training.lightning_package import Trainer, pl

CheckpointSource = str | os.PathLike[str] | IO[bytes]


def read_checkpoint(path: CheckpointSource, map_location: Any = "cpu") -> dict[str, Any]:
    """From a path, a URL that fsspec knows, or a file that is open for reading bytes."""
    file = _fetch(path)
    try:
        with zipfile.ZipFile(file) as archive:  # torch does not look at the checksums.
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"bad checksum in {damaged}")
        if isinstance(file, io.BytesIO):
            file.seek(0)
        return torch.load(file, map_location=map_location, weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} holds Python objects, and loading them could run code. If you trust the file, allow "
            "their classes with torch.serialization.add_safe_globals."
        ) from error
    except (zipfile.BadZipFile, EOFError, RuntimeError) as error:
        if map_location != "cpu":
            read_checkpoint(io.BytesIO(file.getvalue()) if isinstance(file, io.BytesIO) else file)
            raise ValueError(f"The checkpoint is whole, but map_location cannot place it: {error}") from error
        raise ValueError(
            f"{path} is cut off, corrupt or not a checkpoint ({error}). Use an earlier snapshot."
        ) from error


def _fetch(source: CheckpointSource) -> Path | io.BytesIO:
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
            raise TypeError(f"A checkpoint is a path, a URL or a file opened with 'rb', not {source!r}.")
        return io.BytesIO(source.read())
    if is_local(source):
        if (path := Path(source).expanduser()).is_file():
            return path
    else:
        system, place = fsspec.core.url_to_fs(str(source))
        with contextlib.suppress(FileNotFoundError):
            return io.BytesIO(system.cat_file(place))
    raise FileNotFoundError(f"There is no checkpoint file at {source}.")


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
        if weights_only is not False:
            return read_checkpoint(path)
        return super().load_checkpoint(path, map_location, weights_only=False)


class OrderedAsyncIO(pl.plugins.AsyncCheckpointIO):
    """Lightning's own removes the old checkpoint before the new one is written, and reads too early."""

    def remove_checkpoint(self, path: Any) -> None:
        if self._executor is None:
            super().remove_checkpoint(path)
        else:
            self._executor.submit(self._remove_unless_saving_failed, path)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self.teardown()  # It waits for the writes.
        return super().load_checkpoint(*args, **kwargs)

    def _remove_unless_saving_failed(self, path: Any) -> None:
        if self._error is None:
            try:
                super().remove_checkpoint(path)
            except OSError as error:
                self._error = error


def with_guarantees(plugin: Any) -> Any:
    """What takes the place of a stock checkpoint plugin. The user's own kinds are kept."""
    if type(plugin) is pl.plugins.AsyncCheckpointIO:
        return OrderedAsyncIO(with_guarantees(plugin.checkpoint_io))
    return CheckedIO() if type(plugin) is pl.plugins.TorchCheckpointIO else plugin


def run_directory(trainer: Trainer) -> Path:
    """For a run's snapshots, films and figures, where no folder is given.

    TensorBoard's and the CSV logger have a folder a run. Others have one for all, and name the run.
    """
    first = trainer.logger
    if first is None:
        return Path(trainer.default_root_dir)
    if isinstance(first, pl.loggers.TensorBoardLogger | pl.loggers.CSVLogger):
        return Path(first.log_dir)
    root = first.save_dir if first.save_dir and is_local(first.save_dir) else trainer.default_root_dir
    version = f"version_{first.version}" if isinstance(first.version, int) else first.version
    return Path(root, str(first.name or ""), str(version or ""))
