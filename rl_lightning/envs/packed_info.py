"""A step's `info` as a row of bytes, so that replay can keep it whatever its keys. The bytes are JSON."""

import base64
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

_DEEPEST = 8
_INCOMPLETE = b"?"


class InfoPacker(NamedTuple):
    width: int
    needed: frozenset[Any]
    """The keys that are known to be read. Others are kept as far as there is room."""

    def pack(self, info: Mapping[Any, Any], row: np.ndarray) -> None:
        entries = {key: entry_of(key, value, self.width) for key, value in info.items()}
        kept, room = [], self.width - 2
        for key in sorted(entries, key=lambda key: (key not in self.needed, len(entries[key] or b""))):
            if (entry := entries[key]) is not None and len(entry) < room:
                kept.append(entry)
                room -= len(entry) + 1
            elif key in self.needed:
                raise _not_kept(key)
        packed = _INCOMPLETE * (len(kept) < len(entries)) + b"[" + b",".join(kept) + b"]"
        row.data[:] = packed.ljust(self.width, b"\0")

    def unpack(self, row: np.ndarray) -> dict[Any, Any]:
        packed = row.tobytes().rstrip(b"\0")
        pairs = json.loads(packed.removeprefix(_INCOMPLETE) or b"[]", object_hook=_restored)
        return _PartialInfo(pairs, self.needed) if packed.startswith(_INCOMPLETE) else dict(pairs)


class _PartialInfo(dict[Any, Any]):
    """Something was left out, so a key that is absent may yet have been given."""

    def __init__(self, pairs: Any, needed: Collection[Any]) -> None:
        super().__init__(pairs)
        self._needed = needed

    def __contains__(self, key: object) -> bool:
        if not (is_there := super().__contains__(key)) and key not in self._needed:
            raise _not_kept(key)
        return is_there

    def __missing__(self, key: Any) -> Any:
        raise KeyError(key) if key in self._needed else _not_kept(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def entry_of(key: Any, value: Any, most_bytes: int) -> bytes | None:
    """None for what is not plain data, or is too large."""
    try:
        return json.dumps([_plain(key, most_bytes), _plain(value, most_bytes)], separators=",:").encode()  # type: ignore[arg-type]
    except TypeError:
        return None


def _plain(value: Any, most_bytes: int, depth: int = 0) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.nbytes <= most_bytes:
        return {"array": [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]}
    if isinstance(value, dict | list | tuple) and len(value) <= most_bytes and depth < _DEEPEST:
        parts = value.items() if isinstance(value, dict) else value
        plain = [_plain(part, most_bytes, depth + 1) for part in parts]
        return plain if isinstance(value, list) else {"dict" if isinstance(value, dict) else "tuple": plain}
    raise TypeError


def _restored(tagged: dict[str, Any]) -> Any:
    ((kind, content),) = tagged.items()
    if kind == "array":
        dtype, shape, data = content
        return np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
    return dict(content) if kind == "dict" else tuple(content)


def _not_kept(key: Any) -> ValueError:
    return ValueError(
        f"compute_reward reads info[{key!r}], but hindsight could not keep all of a step's info. It keeps "
        "numbers, text, small arrays, and lists and dicts of those. Take anything else out of info."
    )
