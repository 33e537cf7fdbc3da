"""The settings of random views, for the modules and addons that keep a `Views` as `views`."""

from typing import Any

from rl_lightning.core.settings import HasSettings
from rl_lightning.nn.augmentation import Views

_NAMES = ("shift", "crop", "cutout", "color")


def changeable_views(owner: HasSettings, **settings: Any) -> Views:
    """Declare those that `owner` takes, and keep them under their names."""
    for name, value in settings.items():
        setattr(owner, name, owner.changeable(name, value, _check))
    return Views(**settings)


def follow_views(owner: Any, name: str, layout: Any = None) -> None:
    """After the setting `name` has been assigned. A `layout` must have the pictures that the views change."""
    if name in _NAMES:
        views = Views(**{each: getattr(owner, each) for each in _NAMES if each in owner._settings})
        if layout is not None:
            views.require_pictures(owner, layout)
        owner.views = views


def _check(name: str, value: Any) -> Any:
    Views(**{name: value})
    return value
