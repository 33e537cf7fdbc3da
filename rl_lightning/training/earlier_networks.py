"""A module that is given older weights takes on the settings that those were built with, and keeps them."""

from collections.abc import Collection, Mapping
from typing import Any

from rl_lightning.core.declarations import settings_before
from rl_lightning.training.algorithm import Algorithm
from rl_lightning.training.saved_encoder import SavedEncoder

RECORD_KEY = "earlier_settings"
"""For the module, its saved encoder and each addon. A program need not name them to resume again."""


def stored(module: Algorithm, record: Mapping[str, Any]) -> list[dict[str, Any]]:
    return record.get(RECORD_KEY) or [
        settings_before(type(part), record["version"]) for part in _parts(module)
    ]


def without(module: Algorithm, record: Mapping[str, Any], chosen: Collection[str]) -> dict[str, Any]:
    """The record, for a module whose `chosen` settings are to prevail."""
    own, *others = stored(module, record)
    return {**record, RECORD_KEY: [{name: own[name] for name in own if name not in chosen}, *others]}


def adopt(module: Algorithm, record: Mapping[str, Any]) -> None:
    """If that changes anything, the module is left with no networks, to be built again."""
    module.earlier_settings = stored(module, record)
    for part, values in zip(_parts(module), module.earlier_settings, strict=False):
        if changes := {name: value for name, value in values.items() if getattr(part, name, value) != value}:
            part.adopt_settings(changes)
            module.spec = None
    for addon in module.addons if module.spec is None else ():
        addon.is_attached = False


def in_force(module: Algorithm) -> dict[str, Any]:
    """For the record: those that have not been assigned since."""
    kept = [
        {name: value for name, value in values.items() if getattr(part, name, None) == value}
        for part, values in zip(_parts(module), module.earlier_settings, strict=False)
    ]
    return {RECORD_KEY: kept} if any(kept) else {}


def _parts(module: Algorithm) -> list[Any]:
    saved = module.encoder_factory
    return [module, saved if isinstance(saved, SavedEncoder) else None, *module.addons]
