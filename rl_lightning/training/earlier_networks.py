"""A module that is given older weights takes on the settings that those were built with, and keeps them."""

from collections.abc import Collection, Mapping
from typing import Any

from rl_lightning.core.declarations import settings_before
from rl_lightning.training.algorithm import Algorithm
from rl_lightning.training.saved_encoder import SavedEncoder

RECORD_KEY = "earlier_settings"
"""For the module, its saved encoder and each addon. A program need not name them to resume again."""
_CHOSEN_KEY = "chosen_settings"


def stored(module: Algorithm, record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those of the record's version, and those that its run had taken on from a still earlier one."""
    own, *others = (settings_before(type(part), record["version"]) for part in _parts(module))
    for values, taken_on in zip([own, *others], record.get(RECORD_KEY, ()), strict=False):
        values.update(taken_on)
    return [{name: own[name] for name in own if name not in record.get(_CHOSEN_KEY, ())}, *others]


def without(record: Mapping[str, Any], chosen: Collection[str]) -> dict[str, Any]:
    """The record, for a module whose `chosen` settings are to prevail."""
    return {**record, _CHOSEN_KEY: list(chosen)}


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
