"""Notices when Python state that a recording has baked in is no longer what it was."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

_INTERNALS = (set(vars(nn.Module())) | {"_compiled_call_impl"}) - {"training"}
_SIDE_EFFECTS = {"log", "log_dict", "logger", "trainer"}


def _is_simple(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return all(map(_is_simple, value))
    return value is None or (isinstance(value, bool | int | float | str | np.number) and value == value)


def _contents(value: Any) -> Any:
    """The fields of a plain object of settings, such as a dataclass. Anything else as it is."""
    is_settings = not (callable(value) or isinstance(value, dict | Tensor)) and hasattr(value, "__dict__")
    return vars(value) if is_settings else value


class Guards:
    """The attributes that a function has read from `owner` and its submodules, and their tensors."""

    def __init__(self, owner: nn.Module) -> None:
        self._modules = {id(module): module for module in owner.modules()}
        self._values: dict[tuple[int, str], tuple[nn.Module, str, Any]] = {}
        self._tensors: list[tuple[nn.Module, dict[str, Any], str, int]] = []
        self.obstacle: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        def watch(module: nn.Module, name: str) -> Any:
            value = object.__getattribute__(module, name)
            if id(module) in self._modules and name not in _INTERNALS and not name.startswith("__"):
                self._note(module, name, value)
            return value

        for module in self._modules.values():
            for holder in (module._parameters, module._buffers):
                self._tensors += [
                    (module, holder, name, tensor.data_ptr())
                    for name, tensor in holder.items()
                    if tensor is not None
                ]
        nn.Module.__getattribute__ = watch  # type: ignore[assignment, method-assign]
        try:
            yield
        finally:
            del nn.Module.__getattribute__

    def _note(self, module: nn.Module, name: str, value: Any) -> None:
        if name in _SIDE_EFFECTS:
            self.obstacle = f"it uses `self.{name}`"
        elif isinstance(value, Tensor):
            if name in vars(module):  # Not a property, which makes a new tensor every time.
                self._values.setdefault((id(module), name), (module, name, value))
        elif (id(module), name) not in self._values and _is_simple(_contents(value)):
            self._values[id(module), name] = (module, name, copy.deepcopy(_contents(value)))

    def changed_value(self) -> str | None:
        """Cheap enough for every call."""
        for module, name, value in self._values.values():
            now = getattr(module, name)
            if now is not value and (isinstance(now, Tensor) or _contents(now) != value):
                return (
                    f"it reads `{type(module).__name__}.{name}`, which has changed (a buffer that is "
                    "updated in place may change freely)"
                )
        return None

    def moved_tensor(self) -> str | None:
        for module, holder, name, address in self._tensors:
            if holder.get(name) is None or holder[name].data_ptr() != address:
                return f"`{type(module).__name__}.{name}` was replaced, not updated in place"
        return None
