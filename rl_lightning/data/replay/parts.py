"""Steps on disk: zips of `.npy` arrays, written and read a chunk at a time, and never changed afterwards."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rl_lightning.core.arrays import Arrays, Key, bytes_of
from rl_lightning.core.files import replacing
from rl_lightning.data.replay.buffer import Replay
from rl_lightning.data.replay.on_device.buffer import DeviceReplay
from rl_lightning.data.replay.stacks import Stack
from rl_lightning.data.replay.storage import OBSERVED, Rows, successor_key

AnyReplay = Replay | DeviceReplay

_CHUNK_BYTES = 2**24
_CHUNK_ROWS = 2**16
_CHUNKS_PER_PART = 16  # A part stays on disk until its last row has left the replay.


class Part(NamedTuple):
    """A file with each env's rows from the number in `starts` up to that in `stops`."""

    name: str
    chunks: int
    starts: np.ndarray
    stops: np.ndarray

    def shifted(self, by: np.ndarray) -> "Part":
        return self._replace(starts=self.starts + by, stops=self.stops + by)


def write_parts(replay: AnyReplay, starts: np.ndarray, folder: Path, names: Iterator[str]) -> Iterator[Part]:
    """Of the rows from `starts` on."""
    head, envs = replay.storage.bounds()[1], np.arange(replay.storage.num_envs)
    chunk = max(min(_CHUNK_ROWS, _CHUNK_BYTES // bytes_of(replay.fields)) // len(envs), 1)
    while (starts < head).any():
        stops = np.minimum(starts + chunk * _CHUNKS_PER_PART, head)
        longest = int((stops - starts).max())
        part = Part(next(names), -(-longest // chunk), starts, stops)
        with replacing(folder / part.name) as partial, zipfile.ZipFile(partial, "w") as archive:
            for index, offset in enumerate(range(0, longest, chunk)):
                number = starts + np.arange(offset, min(offset + chunk, longest))[:, None]
                valid = number < stops
                rows = Rows(np.broadcast_to(envs, valid.shape), number).where(valid)
                for name, array in [("valid", valid), *_chunk_arrays(replay, rows)]:
                    write_array(archive, f"{index}/{name}", array)
        yield part
        starts = stops


def read_block(archive: zipfile.ZipFile, index: int, keys: list[Key], stacks: list[Stack | None]) -> Arrays:
    """One chunk as a `[T, B]` collection."""
    valid = read_array(archive, f"{index}/valid")
    block: Arrays = {("valid",): valid}

    def spread(key: Key, values: np.ndarray, among: np.ndarray | slice = slice(None)) -> None:
        block[key] = np.zeros((*valid.shape, *values.shape[1:]), values.dtype)
        block[key][tuple(axis[among] for axis in valid.nonzero())] = values

    for number, (key, stack) in enumerate(zip(keys, stacks, strict=True)):
        values = read_array(archive, f"{index}/{number}")
        if key[0] in OBSERVED:
            both_places = read_array(archive, f"{index}/{number}.places")
            for side, places in zip((key, successor_key(key)), both_places, strict=True):
                spread(side, stack.join(values[places], places.shape[:1]) if stack else values[places])
        elif key[0] == "state":
            spread(key, values, read_array(archive, f"{index}/has_state"))
        else:
            spread(key, values)
    return block


def write_array(archive: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
        np.lib.format.write_array(entry, array, allow_pickle=False)


def read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as entry:  # Reading to the end checks its checksum.
        return np.lib.format.read_array(entry, allow_pickle=False)


def _chunk_arrays(replay: AnyReplay, rows: Rows) -> Iterator[tuple[str, np.ndarray]]:
    storage = replay.storage
    has_state, states = replay.states(rows)
    yield "has_state", has_state
    for number, key in enumerate(sorted(replay.fields)):
        if key[0] in OBSERVED:
            values, places = storage.distinct_frames(key, rows)
            yield f"{number}.places", places
        else:
            values = states[key] if key in states else storage.values_of(key, rows)
        yield str(number), values
