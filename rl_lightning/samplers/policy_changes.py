"""What has changed in a learner's policy, in a form that can be applied to a copy in any process."""

import io
import operator
import pickle
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from rl_lightning.compiler.purity import is_library, names_in
from rl_lightning.compiler.reachable_state import REGISTRIES
from rl_lightning.samplers.process import UnpicklableError
from rl_lightning.samplers.weights import Edit, PolicyParts


class Change(NamedTuple):
    """Of one attribute of the layer with this index. `values` holds the new one, or none if it is gone."""

    layer: int
    name: str
    values: list[Any]

    def make(self, parts: PolicyParts) -> bool:
        layer = parts.modules[self.layer]
        if self.name == "__class__":
            object.__setattr__(layer, self.name, *self.values)
        elif self.values:
            vars(layer)[self.name] = self.values[0]
        else:
            vars(layer).pop(self.name, None)
        return self.name in REGISTRIES


class GlobalChange(NamedTuple):
    """Of a global or a class's attribute, of which another process has its own."""

    owner: str
    name: str
    value: Any

    def make(self, parts: PolicyParts) -> bool:
        for owner, holder, name in list(globals_of(parts)):
            if (owner, name) != (self.owner, self.name):
                continue
            if isinstance(holder, type):
                setattr(holder, name, self.value)
            else:
                holder[name] = self.value
        return False


def globals_of(parts: PolicyParts) -> Iterator[tuple[str, Any, str]]:
    """The class attributes and globals that the user's code in a policy names.

    Each comes with a name for its owner that is the same in all processes, and its class or namespace.
    """
    kinds = {kind: None for layer in parts.modules for kind in type(layer).__mro__}
    hooks = [(*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()) for layer in parts.modules]
    pending = [*kinds, *(each for layer in parts.modules for each in vars(layer).values()), *sum(hooks, ())]
    seen: set[int] = set()
    while pending:
        value = pending.pop()
        value = value.fget if isinstance(value, property) else value
        value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        if not isinstance(value, type | FunctionType) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            pending.append(getattr(value, "__wrapped__", None))
            names, namespaces = names_in(value.__code__), [value.__globals__]
            for namespace in namespaces:  # It grows by the modules that are named, as in `config.GAIN`.
                for name in sorted(names & namespace.keys()) if _is_users(namespace) else ():
                    found = namespace[name]
                    yield namespace["__name__"], namespace, name
                    pending.append(found)
                    if isinstance(found, ModuleType) and all(vars(found) is not each for each in namespaces):
                        namespaces.append(vars(found))
        elif not is_library(value.__module__):
            pending += vars(value).values()
            for name in vars(value):
                if not name.startswith("__"):
                    yield f"{value.__module__}.{value.__name__}", value, name


def _is_users(namespace: dict[str, Any]) -> bool:
    return "__name__" in namespace and not is_library(namespace["__name__"])


class PolicyPickler(cloudpickle.Pickler):
    """
    Args:
        counterparts: stand in for the learner's own layers, by their ids. A closure may hold one.
        known: layers and weights that go by their indices, since the receiver has its own.
    """

    def __init__(self, counterparts: Mapping[int, Any], known: Sequence[Any] = ()) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self._counterparts = counterparts
        self._indices = {id(part): index for index, part in enumerate(known)}

    def persistent_id(self, value: Any) -> int | None:
        return self._indices.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._counterparts:
            return operator.getitem, ([self._counterparts[id(value)]], 0)
        return super().reducer_override(value)

    def add(self, value: Any, name: str) -> None:
        try:
            self.dump(value)
        except Exception as error:
            raise UnpicklableError(
                f"{name} cannot be sent to a worker ({error}). Keep open files, locks and connections "
                "outside the policy, or use sampler='serial'."
            ) from error


def pickle_changes(
    changes: Sequence[Change | GlobalChange], parts: PolicyParts, counterparts: Mapping[int, Any]
) -> bytes:
    pickler = PolicyPickler(counterparts, parts.all())
    pickler.dump(len(changes))
    for change in changes:
        owner = type(parts.modules[change.layer]).__name__ if isinstance(change, Change) else change.owner
        pickler.add(change, f"The new value of `{owner}.{change.name}`")
    return pickler.file.getvalue()


def unpickle_changes(message: bytes, parts: PolicyParts) -> list[Edit]:
    own = parts.all()

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return own[index]

    unpickler = Unpickler(io.BytesIO(message))
    return [unpickler.load() for _ in range(unpickler.load())]
