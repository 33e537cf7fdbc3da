"""The values that settings have had, by which a resumed run tells whether its program has changed them."""

from collections.abc import Mapping
from typing import Any

from rl_lightning.core import recipes, redaction
from rl_lightning.core.log import logger

# A callback may assign a setting at every step. A program that starts again repeats only the first few.
_FIRST_KEPT = 8

Record = Mapping[str, list[Any]]


def _described(name: str, value: Any) -> Any:
    described = recipes.describe(value)
    return redaction.redact(described) if name == "env_kwargs" else described


class SettingHistory:
    """Each setting's first values, from the constructor's on, and then its latest."""

    def __init__(self) -> None:
        self._values: dict[str, list[Any]] = {}

    def start(self, name: str, value: Any) -> None:
        self._values[name] = [_described(name, value)]

    def add(self, name: str, value: Any) -> None:
        if name in self._values:
            self._values[name][_FIRST_KEPT:] = [_described(name, value)]

    def record(self) -> dict[str, list[Any]]:
        return {name: list(values) for name, values in self._values.items() if len(values) > 1}

    def missed(self, record: Record) -> dict[str, Any]:
        """The latest value of each setting that went the same way in `record` as here, and then further."""
        latest = {}
        for name, theirs in record.items():
            own = self._values.get(name)
            if own and len(own) < len(theirs) and own == theirs[: len(own)]:
                try:
                    latest[name] = recipes.resolve(theirs[-1])
                except recipes.UnresolvedError as error:
                    logger.warning(
                        f"The {name} that was assigned cannot be restored: {error}. Assign it again."
                    )
        return latest

    def take_over(self, record: Record) -> None:
        self._values |= {name: list(values) for name, values in record.items() if name in self._values}
