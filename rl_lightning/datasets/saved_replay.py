"""The files of `Snapshot(replay=True)`, as episodes."""

import functools

import numpy as np

from rl_lightning.core.arrays import Arrays
from rl_lightning.core.specs import Spec
from rl_lightning.datasets.base import BadDataError, Dataset
from rl_lightning.datasets.npy import NpyArchive, NpyRows
from rl_lightning.replay import files
from rl_lightning.replay.stacks import Stack
from rl_lightning.replay.storage import OBSERVED, successor_key

_READ = (*OBSERVED, "action", "reward", "terminated")


class ReplayDataset(Dataset):
    def open(self, spec: Spec | None) -> None:
        header = files.read_header(self.path, mend="Copy it again.")
        with self.reading(files.HEADER):
            self.task, self.spec = header["task"], Spec.from_plain(header["spec"])
            self._numbers = {tuple(key): number for number, (key, *_) in enumerate(header["fields"])}
            self._stacks = [stack and Stack(*stack) for stack in header["stacks"]]
            self._archive = NpyArchive(self.path, self.resources)
        if spec is not None and not spec.fits(self.spec):
            raise BadDataError(self.path, files.HEADER, f"has {self.spec}, but the env has {spec}.")
        self._member = functools.cache(self._open_member)
        self._index_episodes(range(header["chunks"]))

    def read_steps(self, episode: int, start: int, stop: int) -> Arrays:
        env, offsets = self._envs[episode], self._starts[episode] + np.arange(start, stop)
        chunks = self._chunk_starts.searchsorted(offsets, side="right") - 1
        parts = [self._read_chunk(chunk, env, offsets[chunks == chunk]) for chunk in np.unique(chunks)]
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    def _open_member(self, chunk: int, name: str, field: str) -> NpyRows:
        with self.reading(field):
            return self._archive.rows(f"{chunk}/{name}")

    def _index_episodes(self, chunks: range) -> None:
        """Within a chunk, the steps of all envs are interleaved."""
        valids = [self._member(chunk, "valid", "valid")[:] for chunk in chunks]
        self._chunk_starts = np.cumsum([0, *map(len, valids)])
        self._places = [valid.cumsum(dtype=np.int32).reshape(valid.shape) - 1 for valid in valids]
        valid = np.concatenate(valids) if valids else np.zeros((0, 0), bool)
        is_last = valid & ~np.concatenate([valid[1:], np.zeros_like(valid[:1])])
        for name in ("terminated", "truncated") if valids else ():
            number = str(self._numbers[name,])
            is_last[valid] |= np.concatenate([self._member(chunk, number, name)[:] for chunk in chunks])
        self._envs, lasts = is_last.T.nonzero()
        follows = np.diff(self._envs, prepend=-1) == 0
        self._starts = np.where(follows, np.roll(lasts, 1) + 1, 0)
        self.lengths = lasts + 1 - self._starts

    def _read_chunk(self, chunk: int, env: int, offsets: np.ndarray) -> Arrays:
        rows, piece = self._places[chunk][offsets - self._chunk_starts[chunk], env], {}
        for key, number in self._numbers.items():
            if key[0] not in _READ:
                continue
            values = self._member(chunk, str(number), field := "/".join(key))
            if key[0] not in OBSERVED:
                piece[key] = self.numbers(field, _pick(values, rows), values.shape[1:], offsets[0])
                continue
            for side, places in zip(
                (key, successor_key(key)), self._member(chunk, f"{number}.places", field)[:], strict=True
            ):
                frames, stack = _pick(values, places[rows]), self._stacks[number]
                joined = stack.join(frames, rows.shape) if stack else frames
                piece[side] = self.numbers(field, joined, joined.shape[1:], offsets[0])
        return piece


def _pick(values: NpyRows, rows: np.ndarray) -> np.ndarray:
    return values[rows.min() : rows.max() + 1][rows - rows.min()]
