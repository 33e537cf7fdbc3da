"""Which of a run's files other users must not read."""

from typing import Any

from rl_lightning.core import configs


def holds_secret(config: dict[str, Any]) -> bool:
    """Whether it may. Any text that an env is given could be a key or a password."""
    return any(
        "env_kwargs" in name.split(".") and _has_text(value)
        for name, value in configs.flatten(config).items()
    ) or any(holds_secret(each) for each in _listed_settings(config))


def _has_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


def _listed_settings(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of callbacks, for one."""
    lists = (value for value in configs.flatten(config).values() if isinstance(value, list))
    return [each for items in lists for each in items if isinstance(each, dict)]
