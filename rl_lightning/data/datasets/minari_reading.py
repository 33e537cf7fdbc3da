"""Minari data sets. HDF5 ones are read in slices, since one episode of pixels can take a gigabyte."""

import functools
import importlib
import io
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from PIL import Image

from rl_lightning.core import extras
from rl_lightning.core.arrays import Arrays
from rl_lightning.core.spaces import Layout, Leaf
from rl_lightning.core.specs import Spec
from rl_lightning.data.datasets.base import BadDataError, Dataset
from rl_lightning.data.datasets.hdf5 import Hdf5File
from rl_lightning.envs.maker import is_plain_id

FORMAT_VERSION = 1
"""Of what `collect` adds to the metadata, under `OWN_KEY`."""
OWN_KEY = "rl_lightning"
METADATA, MAIN_FILE = "metadata.json", "main_data.hdf5"
MASKS = "infos/action_mask"


def field_of(name: str, layout: Layout, leaf: Leaf) -> str:
    """A leaf's place in an episode's group."""
    space: Any = layout.space
    for key in leaf.path:
        name += f"/_index_{key}" if isinstance(space, spaces.Tuple) else f"/{key}"
        space = space[key]
    return name


class MinariDataset(Dataset):
    """Its path is the folder with the metadata."""

    def open(self, spec: Spec | None) -> None:
        minari = extras.require("minari", "offline", f"Reading {self.path}")
        with self.reading(METADATA):
            metadata = json.loads((self.path / METADATA).read_bytes())
            own, count = dict(metadata.get(OWN_KEY) or {}), int(metadata["total_episodes"])
            if own.get("version", 0) > FORMAT_VERSION:
                raise BadDataError(self.path, METADATA, "is from a newer rl_lightning. Upgrade it.")
            self.task = own["task"] if own else _task_of(metadata.get("env_spec"))
            self.spec = spec or (Spec.from_plain(own["spec"]) if own else self._spec_of(metadata, minari))
        load: Callable[[int], Callable[[str], Any]]
        if metadata.get("data_format", "hdf5") == "hdf5":
            with self.reading(MAIN_FILE):
                file = Hdf5File(self.path / MAIN_FILE, self.resources)
            file.limit_cache()
            load = functools.partial(_hdf5_episode, file)
        else:
            load = functools.partial(_table_episode, self._open_tables(metadata, minari))
        self._episode = functools.lru_cache(1)(load)
        self.lengths = np.array([self._column(index, "rewards").shape[0] for index in range(count)], np.int64)

    def read_steps(self, episode: int, start: int, stop: int) -> Arrays:
        def rows(field: str, extra: int = 0) -> tuple[str, np.ndarray]:
            label, column = f"episode_{episode}/{field}", self._column(episode, field)
            self.require_length(label, column, self.lengths[episode] + extra, "its rewards call for")
            with self.reading(label):
                return label, column[start : stop + extra]

        terminated = self.flags(*rows("terminations"), start)
        markers = {"terminations": terminated}
        if self._find(episode, "truncations") is not None:
            markers["truncations"] = self.flags(*rows("truncations"), start)
        for field, flags in markers.items():
            if flags[: self.lengths[episode] - 1 - start].any():
                raise BadDataError(
                    self.path,
                    f"episode_{episode}/{field}",
                    "is set before the episode's end. Split it there.",
                )
        piece: Arrays = {
            ("reward",): self.numbers(*rows("rewards"), (), start).astype(np.float32),
            ("terminated",): terminated,
        }
        for leaf in self.spec.actions.leaves:
            field = field_of("actions", self.spec.actions, leaf)
            piece[("action", *leaf.key)] = self.actions(*rows(field), leaf, start)
        for leaf in self.spec.observations.leaves:
            label, values = rows(field_of("observations", self.spec.observations, leaf), 1)
            with self.reading(label):
                values = _decoded(values, leaf)
            values = self.observations(label, values, leaf, start)
            piece[("observation", *leaf.key)] = values[:-1]
            piece[("next_observation", *leaf.key)] = values[1:]
        if (size := self.spec.masks.size) and self._find(episode, MASKS) is not None:
            masks = self.numbers(*rows(MASKS, 1), (size,), start) != 0
            masks |= ~masks.any(1, keepdims=True)  # An env may well allow nothing at its end.
            piece["action_mask",], piece["next_action_mask",] = masks[:-1], masks[1:]
        return piece

    def _find(self, episode: int, field: str) -> Any:
        with self.reading(f"episode_{episode}/{field}"):
            return self._episode(episode)(field)

    def _column(self, episode: int, field: str) -> Any:
        label, column = f"episode_{episode}/{field}", self._find(episode, field)
        if not getattr(column, "shape", None):
            raise BadDataError(self.path, label, f"is missing, or is no array. The spaces are {self.spec}.")
        return column

    def _spec_of(self, metadata: dict[str, Any], minari: Any) -> Spec:
        names = ("observation_space", "action_space")
        if missing := [name for name in names if name not in metadata]:
            raise BadDataError(self.path / METADATA, missing[0], "is missing. Pass the env that has it.")
        return Spec(*(minari.serialization.deserialize_space(metadata[name]) for name in names))

    def _open_tables(self, metadata: dict[str, Any], minari: Any) -> Any:
        """Not by `MinariStorage.read`, which would import the env that is named if it lacked a space."""
        with self.reading(METADATA):
            own = self._spec_of(metadata, minari)
            storages = importlib.import_module("minari.dataset._storages")
            storage = storages.get_minari_storage(metadata["data_format"])
        is_picture = minari.dataset.minari_storage.is_image_space

        def undecoded(space: Any) -> Any:
            """Minari would open a picture in whichever format it claims, and PostScript is a program."""
            if isinstance(space, spaces.Dict):
                return spaces.Dict({name: undecoded(part) for name, part in space.items()})
            if isinstance(space, spaces.Tuple):
                return spaces.Tuple(map(undecoded, space))
            return Space() if metadata.get("jpeg_encoding", True) and is_picture(space) else space

        both = undecoded(own.observation_space), undecoded(own.action_space)
        return storage(self.path, *both, jpeg_encoding=False)


def _hdf5_episode(file: Hdf5File, episode: int) -> Callable[[str], Any]:
    if (group := file.find(f"episode_{episode}")) is None:
        raise LookupError("the episode is missing")
    return functools.cache(lambda field: file.find(field, group))


def _table_episode(storage: Any, episode: int) -> Callable[[str], Any]:
    return _flattened(next(iter(storage.get_episodes([episode])))).get


def _task_of(env_spec: str | None) -> dict[str, Any] | None:
    """By its id alone: the entry point and the wrappers that a file names are never imported."""
    described = json.loads(env_spec or "{}")
    if not is_plain_id(described.get("id")) or described.get("additional_wrappers"):
        return None
    limit = {"max_episode_steps": steps} if (steps := described.get("max_episode_steps")) else {}
    kwargs = {name: value for name, value in (described.get("kwargs") or {}).items() if name != "render_mode"}
    return {"env": described["id"], "kwargs": kwargs | limit}


def _flattened(tree: Any, prefix: str = "") -> dict[str, Any]:
    if isinstance(tree, tuple):
        tree = {f"_index_{index}": part for index, part in enumerate(tree)}
    if isinstance(tree, list):  # Of undecoded pictures.
        tree = np.fromiter((np.frombuffer(picture, np.uint8) for picture in tree), object)
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {
        key: leaf for name, part in tree.items() for key, leaf in _flattened(part, f"{prefix}{name}/").items()
    }


def _decoded(values: np.ndarray, leaf: Leaf) -> np.ndarray:
    """Minari may store each picture as the bytes of a JPEG."""
    is_picture = leaf.dtype == np.uint8 and len(leaf.shape) > 1
    if not (is_picture and values.ndim <= 2 and bytes(values[0][:2]) == b"\xff\xd8"):
        return values
    return np.stack([np.asarray(Image.open(io.BytesIO(row.tobytes()), formats=["JPEG"])) for row in values])
