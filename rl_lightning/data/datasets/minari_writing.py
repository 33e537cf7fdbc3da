"""Writes a Minari data set that can be read at any moment, with the episodes that are whole by then."""

import dataclasses
import json
import re
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from rl_lightning.core import extras
from rl_lightning.core.actions import ActionDecoder
from rl_lightning.core.arrays import Arrays
from rl_lightning.core.files import replacing
from rl_lightning.core.redaction import redact
from rl_lightning.core.specs import Spec
from rl_lightning.data.datasets.minari_reading import (
    FORMAT_VERSION,
    MAIN_FILE,
    MASKS,
    METADATA,
    OWN_KEY,
    field_of,
)
from rl_lightning.data.replay.storage import successor_key
from rl_lightning.envs.ids import is_provided

_SECONDS_BETWEEN_COMMITS = 1.0
_SMALLEST_COMPRESSED_ROW = 256
_CHUNK_BYTES = 2**18


class MinariWriter:
    """Pictures are compressed without loss. Minari's own writer would make them JPEGs, or leave them raw."""

    def __init__(self, path: Path, spec: Spec, task: dict[str, Any] | None, source: str) -> None:
        minari, h5py = (extras.require(name, "offline", "Collecting") for name in ("minari", "h5py"))
        self._spec, self._folder = spec, path / "data"
        self.episodes = self.steps = 0
        name = re.sub(r"[^-\w]", "_", path.name)
        self._metadata = {
            "dataset_id": name if re.search(r".-v\d+$", name) else f"{name}-v0",
            "minari_version": minari.__version__,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "algorithm_name": source,
            "observation_space": minari.serialization.serialize_space(spec.observation_space),
            "action_space": minari.serialization.serialize_space(spec.action_space),
            **_env_spec(task),
            OWN_KEY: {"version": FORMAT_VERSION, "task": task, "spec": spec.to_plain()},
        }
        self._folder.mkdir(parents=True)
        self._file = h5py.File(self._folder / MAIN_FILE, "x", locking=False)
        self._commit()

    def add(self, steps: Arrays, has_masks: bool) -> None:
        """One episode. Of the `next_` fields, it needs only the last row."""
        spec, count = self._spec, len(steps["reward",])

        def with_last(*key: str) -> np.ndarray:
            return np.concatenate([steps[key], steps[successor_key(key)][-1:]])

        actions = ActionDecoder(spec.actions).batch(
            [steps[("action", *each.key)] for each in spec.actions.leaves]
        )
        columns = {
            "rewards": steps["reward",],
            "terminations": steps["terminated",],
            "truncations": steps["truncated",],
            **{field_of("actions", spec.actions, leaf): leaf.pick(actions) for leaf in spec.actions.leaves},
            **({MASKS: with_last("action_mask").astype(np.int8)} if has_masks else {}),
        }
        for leaf in spec.observations.leaves:
            values = with_last("observation", *leaf.key).astype(leaf.dtype, copy=False)
            columns[field_of("observations", spec.observations, leaf)] = values
        group = self._file.create_group(f"episode_{self.episodes}")
        group.attrs.update(id=self.episodes, total_steps=count, rewards_sum=steps["reward",].sum(dtype=float))
        for field, values in columns.items():
            group.create_dataset(field, data=values, **_compression(values))
        self.episodes, self.steps = self.episodes + 1, self.steps + count
        self._is_committed = False

    def commit_if_due(self) -> None:
        if not self._is_committed and time.monotonic() - self._committed_at > _SECONDS_BETWEEN_COMMITS:
            self._commit()

    def close(self) -> None:
        try:
            self._commit()
        finally:
            self._file.close()

    def _commit(self) -> None:
        """Readers believe the metadata, so it follows the data."""
        self._file.flush()
        size = round((self._folder / MAIN_FILE).stat().st_size / 1e6, 1)
        totals = {"total_episodes": self.episodes, "total_steps": self.steps, "dataset_size": size}
        with replacing(self._folder / METADATA) as partial:
            partial.write_text(json.dumps(self._metadata | totals))
        self._committed_at, self._is_committed = time.monotonic(), True


def _compression(values: np.ndarray) -> dict[str, Any]:
    if values.dtype.itemsize > 1 or values[0].nbytes < _SMALLEST_COMPRESSED_ROW:
        return {}
    rows = min(max(_CHUNK_BYTES // values[0].nbytes, 1), len(values))
    return {"compression": "lzf", "chunks": (rows, *values.shape[1:])}


def _env_spec(task: dict[str, Any] | None) -> dict[str, str]:
    """For Minari's `recover_environment`, where Gymnasium alone makes the same env."""
    if (
        task is None
        or "wrappers" in task
        or is_provided(task["env"])
        or task["env"] not in gymnasium.registry
    ):
        return {}
    registered, kwargs = gymnasium.registry[task["env"]], dict(task["kwargs"])
    if not isinstance(registered.entry_point, str):
        return {}
    limit = kwargs.pop("max_episode_steps", registered.max_episode_steps)
    try:
        described = dataclasses.replace(
            registered, kwargs=redact(registered.kwargs) | kwargs, max_episode_steps=limit
        )
        return {"env_spec": described.to_json()}
    except (TypeError, ValueError):  # Registered arguments that JSON cannot hold.
        return {}
