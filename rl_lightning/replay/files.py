"""Replay on disk: a zip of `.npy` arrays and a JSON header, written and read a chunk at a time.

It holds steps in order and not the rings, so it loads into a replay of another capacity or view. The format
is in docs/architecture.md.
"""

import contextlib
import json
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from rl_lightning.core.arrays import Arrays, Key, bytes_of
from rl_lightning.core.specs import Spec
from rl_lightning.replay.buffer import Replay
from rl_lightning.replay.stacks import Stack
from rl_lightning.replay.storage import OBSERVED, Rows, successor_key

FORMAT_VERSION = 1
HEADER = "header.json"
_CHUNK_BYTES = 2**24
_CHUNK_ROWS = 2**16
START_EMPTY = "To resume with an empty replay, move the file away."


def save(replay: Replay, file: IO[bytes], collected: int, spec: Spec, task: dict[str, Any] | None) -> None:
    """`collected` is the env steps that have gone into the replays of all ranks. With the env's `spec` and
    `task`, the file serves as a data set too."""
    storage = replay.storage
    lengths, envs = storage.head - storage.tail, np.arange(storage.num_envs)
    chunk = max(min(_CHUNK_ROWS, _CHUNK_BYTES // bytes_of(replay.fields)) // storage.num_envs, 1)
    starts = range(0, int(lengths.max()), chunk)
    header = {
        "version": FORMAT_VERSION,
        **_describe(replay),
        "stacks": [storage.stacks.get(key) for key in sorted(replay.fields)],
        "first_steps": (storage.step[storage.slots(envs, storage.tail)] * (lengths > 0)).tolist(),
        "chunks": len(starts),
        "collected": collected,
        "spec": spec.to_plain(),
        "task": task,
    }
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(HEADER, json.dumps(header))
        for index, start in enumerate(starts):
            offset = np.arange(start, min(start + chunk, lengths.max()))[:, None]
            valid = offset < lengths
            rows = Rows(np.broadcast_to(envs, valid.shape), storage.tail + offset).where(valid)
            for name, array in [("valid", valid), *_chunk_arrays(replay, rows)]:
                with archive.open(f"{index}/{name}.npy", "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, array, allow_pickle=False)


def read_header(path: Path, mend: str = START_EMPTY) -> dict[str, Any]:
    with _opened(path, mend) as archive:
        header = json.loads(archive.read(HEADER))
        version = int(header["version"])
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than this rl_lightning. Upgrade it."
        )
    return header


def load(replay: Replay, path: Path) -> None:
    """Into an empty replay. Episodes that were under way are cut, so nothing joins them to later steps."""
    header = read_header(path)
    for name, own in json.loads(json.dumps(_describe(replay))).items():
        if header.get(name) != own:
            raise ValueError(f"{path} was saved with {_contrast(name, header.get(name), own)}. {START_EMPTY}")
    first_numbers = np.array(header["first_steps"])
    replay.storage.skip_to(first_numbers)
    with _opened(path) as archive:
        stacks = [stack and Stack(*stack) for stack in header["stacks"]]
        for index in range(header["chunks"]):
            replay.add(_read_block(archive, index, replay, stacks))
        replay.cut(np.arange(replay.storage.num_envs))
        # Only now, since a sequence is admitted some steps after its own.
        for index in range(header["chunks"] if replay.is_prioritized else 0):
            valid = _read(archive, index, "valid")
            offset, env = valid.nonzero()
            replay.restore_priorities(
                Rows(env, first_numbers[env] + offset), _read(archive, index, "priority")
            )
            first_numbers += len(valid)


def _describe(replay: Replay) -> dict[str, Any]:
    """What a file and a replay must agree on."""
    has_states = any(key[0] == "state" for key in replay.fields)
    return {
        "num_envs": replay.storage.num_envs,
        "fields": [
            (key, shape, np.dtype(dtype).name) for key, (shape, dtype) in sorted(replay.fields.items())
        ],
        "sequences": replay.sequences._asdict() if has_states and replay.sequences else None,
    }


def _contrast(name: str, saved: Any, own: Any) -> str:
    if name == "fields":
        saved, own = (
            [each for each in one if each not in other] for one, other in ((saved, own), (own, saved))
        )
    return f"{name}={saved}, but this run has {name}={own}"


def _chunk_arrays(replay: Replay, rows: Rows) -> Iterator[tuple[str, np.ndarray]]:
    storage = replay.storage
    slots = storage.slots(*rows)
    yield "priority", replay.priorities(rows)
    has_state, states = replay.states(rows)
    yield "has_state", has_state
    for number, key in enumerate(sorted(replay.fields)):
        if key[0] in OBSERVED:
            frames = np.stack([storage.frames_of(slots), storage.frames_of(slots, successor=True)])
            values, places = storage.distinct_frames(key, rows.env, frames)
            yield f"{number}.places", places
        else:
            values = states[key] if key in states else storage.fields[key][slots]
        yield str(number), values


def _read_block(archive: zipfile.ZipFile, index: int, replay: Replay, stacks: list[Stack | None]) -> Arrays:
    valid = _read(archive, index, "valid")
    block: Arrays = {("valid",): valid}

    def spread(key: Key, values: np.ndarray, among: Any = ...) -> None:
        block[key] = np.zeros((*valid.shape, *values.shape[1:]), values.dtype)
        block[key][tuple(axis[among] for axis in valid.nonzero())] = values

    for number, (key, stack) in enumerate(zip(sorted(replay.fields), stacks, strict=True)):
        values = _read(archive, index, str(number))
        if key[0] in OBSERVED:
            sides = zip((key, successor_key(key)), _read(archive, index, f"{number}.places"), strict=True)
            for side, places in sides:
                spread(side, stack.join(values[places], places.shape[:1]) if stack else values[places])
        else:
            spread(key, values, _read(archive, index, "has_state") if key[0] == "state" else ...)
    return block


def _read(archive: zipfile.ZipFile, index: int, name: str) -> np.ndarray:
    with archive.open(f"{index}/{name}.npy") as entry:  # Reading to the end checks its checksum.
        return np.lib.format.read_array(entry, allow_pickle=False)


@contextlib.contextmanager
def _opened(path: Path, mend: str = START_EMPTY) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is cut off, corrupt or not a replay ({error}). {mend}") from error
