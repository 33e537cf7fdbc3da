"""HDF5 files, read without following them into any other file."""

import contextlib
from pathlib import Path
from typing import Any

from rl_lightning.core import extras
from rl_lightning.data.datasets.base import BadDataError

_MOST_SOFT_LINKS = 16  # In a row, as in HDF5 itself.


class Hdf5File:
    """A link, a virtual array and external storage can each name any file on the reader's machine."""

    def __init__(self, path: Path, resources: contextlib.ExitStack) -> None:
        self._path, self._h5py = path, extras.require("h5py", "offline", f"Reading {path}")
        self.root = resources.enter_context(self._h5py.File(path, "r", locking=False))

    def limit_cache(self) -> None:
        """HDF5's index of what has been read would otherwise grow to hundreds of megabytes."""
        settings = self.root.id.get_mdc_config()
        settings.set_initial_size = True
        settings.initial_size = settings.min_size = settings.max_size = 2**18
        self.root.id.set_mdc_config(settings)

    def arrays(self, place: str = "") -> dict[str, Any]:
        """Those directly in that group, by their paths."""
        group = self.find(place)
        names = list(group) if isinstance(group, self._h5py.Group) else []
        found = {f"{place}/{name}".lstrip("/"): self.find(name, group) for name in names}
        return {name: each for name, each in found.items() if isinstance(each, self._h5py.Dataset)}

    def find(self, place: str, group: Any = None, soft_links: int = 0) -> Any:
        """The group or the array, or None. It goes link by link, since h5py would follow them all."""
        h5py = self._h5py
        found = self.root if group is None or place.startswith("/") else group
        for name in (part.encode() for part in place.split("/") if part not in ("", ".")):
            if not (isinstance(found, h5py.Group) and found.id.links.exists(name)):
                return None
            kind = found.id.links.get_info(name).type
            if kind == h5py.h5l.TYPE_HARD:
                found = found[name]
            elif kind != h5py.h5l.TYPE_SOFT:
                raise self._elsewhere(f"{found.name}/{name.decode()}")
            elif soft_links < _MOST_SOFT_LINKS:
                found = self.find(found.id.links.get_val(name).decode(), found, soft_links + 1)
            else:
                raise ValueError("its links go in a circle")
        if isinstance(found, h5py.Dataset) and (found.is_virtual or found.external):
            raise self._elsewhere(found.name)
        return found

    def _elsewhere(self, place: str) -> BadDataError:
        return BadDataError(
            self._path,
            place.lstrip("/"),
            "is kept in another file, and a data set may not choose files to read. Copy the values into it.",
        )
