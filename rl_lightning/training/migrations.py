"""Brings what an earlier release stored in a checkpoint up to the present format."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

FORMAT_VERSION = 5
# Public classes are found by name wherever they lie. These are the others that a checkpoint may name.
_MOVED = {
    "rl_lightning.modules.saved_encoder:SavedEncoder": "rl_lightning.training.saved_encoder:SavedEncoder"
}


def check_version(record: Mapping[str, Any]) -> None:
    if record["version"] > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has format version {record['version']}, and this rl_lightning reads up to "
            f"version {FORMAT_VERSION}. Upgrade rl_lightning."
        )


def with_present_paths(stored: Any) -> Any:
    if isinstance(stored, list):
        return [with_present_paths(each) for each in stored]
    if isinstance(stored, dict):
        return {key: with_present_paths(each) for key, each in stored.items()}
    return _MOVED.get(stored, stored) if isinstance(stored, str) else stored


def without_settings(record: Mapping[str, Any], omitted: Collection[str]) -> dict[str, Any]:
    """Before version 3, modules took and stored some settings that they had no use for."""
    if record["version"] >= 3:
        return dict(record)

    def kept(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if name not in omitted}

    own, *addons = record.get("histories", [{}])
    changed = {"arguments": kept(record["arguments"]), "assigned": kept(record.get("assigned", {}))}
    return {**record, **changed, "histories": [kept(own), *addons]}


def rename_weights(state_dict: dict[str, Any], prefix: str, renamed: Mapping[str, str]) -> None:
    for old, new in renamed.items():
        if prefix + old in state_dict:
            state_dict[prefix + new] = state_dict.pop(prefix + old)


def with_unbuilt_addons(
    record: Mapping[str, Any], state_dict: Mapping[str, Any], addons: nn.Module
) -> Mapping[str, Any]:
    """Before version 3, an outside algorithm never built its addons' networks, and so stored none."""
    return (
        {**addons.state_dict(prefix="addons."), **state_dict}
        if record["version"] < 3 and addons
        else state_dict
    )
