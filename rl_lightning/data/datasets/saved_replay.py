"""The replay that `Snapshot` saves, as episodes."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rl_lightning.core.arrays import Arrays
from rl_lightning.core.specs import Spec
from rl_lightning.data.datasets.base import BadDataError, Dataset
from rl_lightning.data.datasets.npy import NpyArchive, NpyRows
from rl_lightning.data.replay import files
from rl_lightning.data.replay.stacks import Stack
from rl_lightning.data.replay.storage import OBSERVED, successor_key

_READ = (*OBSERVED, "action", "reward", "terminated")
_MOST_OPEN_PARTS = 32  # A replay may have more parts than a process may open files.


class _Chunk(NamedTuple):
    part: str
    number: int
    places: np.ndarray
    """`[T, B]`: where each step lies in the chunk's arrays, in which those of all envs are interleaved."""


class _OpenPart(NamedTuple):
    member: Callable[[str], NpyRows]
    resources: contextlib.ExitStack


class ReplayDataset(Dataset):
    def open(self, spec: Spec | None) -> None:
        self._index = files.read_index(self.path, mend="Copy it again.")
        header = self._index.header
        with self.reading(files.HEADER):
            self.task, self.spec = header["task"], Spec.from_plain(header["spec"])
            self._numbers = {tuple(key): number for number, (key, *_) in enumerate(header["fields"])}
            self._stacks = [stack and Stack(*stack) for stack in header["stacks"]]
        if spec is not None and not spec.fits(self.spec):
            raise BadDataError(self.path, files.HEADER, f"has {self.spec}, but the env has {spec}.")
        for part in self._index.parts:
            if not (path := self._index.folder / part.name).is_file():
                raise BadDataError(self.path, "the part", f"{path} is missing. Copy that folder too.")
        self._open_parts: OrderedDict[str, _OpenPart] = OrderedDict()
        self.resources.callback(self._close_parts, 0)
        self._index_episodes(header["num_envs"])

    def read_steps(self, episode: int, start: int, stop: int) -> Arrays:
        env, offsets = self._envs[episode], self._starts[episode] + np.arange(start, stop)
        chunks = self._chunk_starts[:, env].searchsorted(offsets, side="right") - 1
        parts = [self._read_chunk(chunk, env, offsets[chunks == chunk]) for chunk in np.unique(chunks)]
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    def _member(self, part: str, chunk: int, name: str, field: str) -> NpyRows:
        with self.reading(field):
            if part not in self._open_parts:
                self._close_parts(_MOST_OPEN_PARTS - 1)
                with contextlib.ExitStack() as stack:
                    archive = NpyArchive(self._index.folder / part, stack)
                    self._open_parts[part] = _OpenPart(functools.cache(archive.rows), stack.pop_all())
            self._open_parts.move_to_end(part)
            return self._open_parts[part].member(f"{chunk}/{name}")

    def _close_parts(self, kept: int) -> None:
        while len(self._open_parts) > kept:
            self._open_parts.popitem(last=False)[1].resources.close()

    def _index_episodes(self, num_envs: int) -> None:
        parts = self._index.parts
        lengths = parts[-1].stops.clip(0) if parts else np.zeros(num_envs, np.int64)
        is_last = np.arange(lengths.max())[:, None] == lengths - 1
        is_last[self._index.truncated.number, self._index.truncated.env] = True
        self._chunks, chunk_starts = [], []
        for part in parts:
            starts = part.starts
            for chunk in range(part.chunks):
                valid = self._member(part.name, chunk, "valid", "valid")[:]
                step, env = valid.nonzero()
                number = starts[env] + step
                for name in ("terminated", "truncated"):
                    ends = self._member(part.name, chunk, str(self._numbers[name,]), name)[:] & (number >= 0)
                    is_last[number[ends], env[ends]] = True
                self._chunks.append(
                    _Chunk(part.name, chunk, valid.cumsum(dtype=np.int32).reshape(valid.shape) - 1)
                )
                chunk_starts.append(starts)
                starts = starts + valid.sum(0)
        self._chunk_starts = np.array(chunk_starts)
        self._envs, lasts = is_last.T.nonzero()
        follows = np.diff(self._envs, prepend=-1) == 0
        self._starts = np.where(follows, np.roll(lasts, 1) + 1, 0)
        self.lengths = lasts + 1 - self._starts

    def _read_chunk(self, index: int, env: int, offsets: np.ndarray) -> Arrays:
        part, chunk, row_places = self._chunks[index]
        rows, piece = row_places[offsets - self._chunk_starts[index, env], env], {}
        for key, number in self._numbers.items():
            if key[0] not in _READ:
                continue
            values = self._member(part, chunk, str(number), field := "/".join(key))
            if key[0] not in OBSERVED:
                piece[key] = self.numbers(field, _pick(values, rows), values.shape[1:], offsets[0])
                continue
            both_places = self._member(part, chunk, f"{number}.places", field)[:]
            for side, places in zip((key, successor_key(key)), both_places, strict=True):
                frames, stack = _pick(values, places[rows]), self._stacks[number]
                joined = stack.join(frames, rows.shape) if stack else frames
                piece[side] = self.numbers(field, joined, joined.shape[1:], offsets[0])
        return piece


def _pick(values: NpyRows, rows: np.ndarray) -> np.ndarray:
    return values[rows.min() : rows.max() + 1][rows - rows.min()]
