"""Rows of the `.npy` arrays in a zip file, read without loading the rest."""

import contextlib
import math
import struct
import tempfile
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

_COPIED_AT_ONCE = 2**22
_FIXED_PART_OF_A_ZIP_HEADER = struct.Struct("<26xHH")


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    formats = np.lib.format
    is_first_version = formats.read_magic(file) == (1, 0)
    return (formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0)(file)


class NpyRows:
    """Sliced like an array. A memory map would count all that was ever read towards the process's size."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        """`file` stands at the start of the array, which takes `size` bytes with its header."""
        end = file.tell() + size
        self.shape, self._is_by_column, self.dtype = _read_header(file)
        self._file, self._start = file, file.tell()
        if not self.dtype.hasobject and end - self._start < math.prod(self.shape) * self.dtype.itemsize:
            raise EOFError(f"it is too short for its shape, {self.shape}")

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        count, width = max(stop - start, 0), math.prod(self.shape[1:])
        if not self._is_by_column:
            return self.flat(start * width, count * width).reshape(count, *self.shape[1:])
        columns = [self.flat(column * self.shape[0] + start, count) for column in range(width)]
        return np.concatenate(columns).reshape(count, *self.shape[1:], order="F")

    def flat(self, start: int, count: int) -> np.ndarray:
        self._file.seek(self._start + start * self.dtype.itemsize)
        return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype, count)


class NpyArchive:
    def __init__(self, path: Path, resources: contextlib.ExitStack) -> None:
        self._resources = resources
        self._file = resources.enter_context(path.open("rb"))
        self.zip = resources.enter_context(zipfile.ZipFile(path))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every array, from its header alone."""
        shapes = {}
        for name in self.zip.namelist():
            if name.endswith(".npy"):
                with self.zip.open(name) as entry:
                    shapes[name.removesuffix(".npy")] = _read_header(entry)[0]
        return shapes

    def rows(self, name: str) -> NpyRows:
        """This reads the member once, for its checksum. A compressed one is unpacked to a temporary file."""
        member = self.zip.getinfo(f"{name}.npy")
        is_packed = member.compress_type != zipfile.ZIP_STORED
        file: IO[bytes] = self._file
        if is_packed:
            file = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with self.zip.open(member) as entry:
            while content := entry.read(_COPIED_AT_ONCE):
                if is_packed:
                    file.write(content)
        file.seek(0 if is_packed else member.header_offset)
        if not is_packed:
            file.seek(sum(_FIXED_PART_OF_A_ZIP_HEADER.unpack(file.read(_FIXED_PART_OF_A_ZIP_HEADER.size))), 1)
        return NpyRows(file, member.file_size)
