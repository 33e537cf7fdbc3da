"""Guards all the state that traced code can get at.

Python gets at an object only through a global, a closure, an attribute or a collection. So following every
attribute that the traced lines name, on every object found, finds all that they can have read or written.
"""

import builtins
import gc
import sys
import weakref
from collections import OrderedDict, deque
from types import BuiltinFunctionType as Builtin
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.compiler import purity
from rl_lightning.compiler.guards import ABSENT, Guards
from rl_lightning.compiler.recording import memory_of
from rl_lightning.compiler.tracing import NAMED_ACCESS, Trace

REGISTRIES = ("_parameters", "_buffers", "_modules")
_MODULE_INTERNALS = {*vars(nn.Module()), "_compiled_call_impl"} - {"training"}
# Trusted code reads these: a TensorDict's contents, and what a decorator wraps.
_READ_ON_TRUST = {"_tensordict", "_non_tensordict", "_batch_size", "__wrapped__"}
_NAMELESS_ACCESS = {"__dict__", "__globals__", "__closure__", "__match_args__", "__subclasses__"}
# Past these, checking costs more than compiling saves.
_MOST_OBJECTS = 20_000
_MOST_ARRAY_BYTES = 2**20


class Walk:
    """Finds the objects that some roots hold, and guards each step of the way.

    A subclass says which attributes to follow, and what to do with tensors, functions and classes.
    """

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._pending: deque[tuple[Any, Any, Guards]] = deque()

    def follow(self, value: Any, topic: Any, guards: Guards) -> None:
        is_constant = issubclass(type(value), purity.CONSTANTS) and not type(value).__dictoffset__
        if not is_constant and value is not ABSENT and id(value) not in self._seen:
            self._seen[id(value)] = value
            self._pending.append((value, topic, guards))

    def finish(self) -> None:
        while self._pending:
            self._visit(*self._pending.popleft())

    def _visit(self, value: Any, topic: Any, guards: Guards) -> None:
        raise NotImplementedError

    def _follow_contents(self, value: Any, topic: Any, guards: Guards) -> None:
        """Those that native code can read without naming them."""
        kind, found = type(value), []
        if kind is MappingProxyType:
            found = gc.get_referents(value)
        elif issubclass(kind, dict):
            base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict  # Not a subclass's methods.
            found = guards.members(base.keys(value), topic)
            found = found and found + guards.members(base.values(value), topic)
        elif issubclass(kind, tuple):
            found = list(tuple.__iter__(value))
        elif issubclass(kind, purity.COLLECTIONS):
            found = guards.members(value, topic)
        elif issubclass(kind, SimpleNamespace):  # Its `==` and `repr` read every attribute.
            found = [each for each in guards.members(vars(value).values(), topic) if type(each) is kind]
        elif issubclass(kind, weakref.ref):
            found = [value()]
        elif issubclass(kind, np.ndarray):
            guards.measure(_array_contents, value, topic)
            found = list(value.flat) if value.dtype == object else []
        fields = (name for base in kind.__mro__ for name in purity.FIELDS.get(base, ()))
        for each in (*found, *(getattr(value, name) for name in fields)):
            self.follow(each, topic, guards)


class ReachableState(Walk):
    """What `function` can get at, if it runs only the lines of `trace`.

    The guards come in two sets. `structure` has the networks' layers, hooks and tensors, and the code of
    libraries. `values` has all else.
    """

    def __init__(self, function: Any, trace: Trace) -> None:
        super().__init__()
        self._trace = trace
        self._names = trace.attributes | _READ_ON_TRUST
        self._functions: set[CodeType] = set()
        self.structure, self.values = Guards(), Guards()
        self.memory: set[int] = set()
        """That of every tensor found."""
        self.obstacle = trace.obstacle
        for name in sorted(self._names & _NAMELESS_ACCESS):
            self._refuse(f"it reads attributes without naming them, through `{name}`")
        self.structure.measure(_ambient_state, None, "torch's gradient mode or default dtype")
        self.follow(function, "the function", self.values)
        for (_, name), namespace in sorted(trace.globals.items(), key=lambda entry: entry[0][1]):
            self._follow_global(namespace, name)
        for name in sorted(trace.imports):
            if name not in sys.modules:
                self._refuse(f"it imports `{name}` by a relative name")
            for module in (name, name.partition(".")[0]):
                self.follow(self.structure.item(sys.modules, module, module), module, self.values)
        self.finish()
        self._require_closures()

    def is_like(self, other: "ReachableState") -> bool:
        """Whether both found the same objects and equal constants."""
        return (self.structure.facts, self.values.facts) == (other.structure.facts, other.values.facts)

    def first_change(self) -> str:
        return next(iter([*self.values.broken(), *self.structure.broken()]), "a Python value")

    def _refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def _follow_global(self, namespace: dict[str, Any], name: str) -> None:
        guards = self._guards_for(namespace.get("__name__"))
        value = guards.item(namespace, name, name)
        if value is ABSENT and name not in NAMED_ACCESS:  # The trace has the names that those were given.
            value = vars(builtins).get(name, ABSENT)
        self.follow(value, name, guards)

    def _guards_for(self, module: object) -> Guards:
        return self.structure if purity.is_library(module) else self.values

    def _visit(self, value: Any, topic: str, guards: Guards) -> None:
        kind = type(value)
        if len(self._seen) > _MOST_OBJECTS or _is_too_large(value):
            self._refuse(f"`{topic}` is too large to check at every update (keep it in a tensor)")
        elif issubclass(kind, type):
            self._visit_class(value, topic)
        elif purity.is_pure_native(value):
            pass
        elif kind is torch.Generator:
            if self._names & purity.GENERATOR_STATE:
                self._refuse("it seeds, saves or restores a random state")
        elif kind is Builtin and not isinstance(value.__self__, ModuleType | None):
            self.follow(value.__self__, topic, guards)
            if value.__self__ is not ABSENT and purity.hides_state(type(value.__self__)):
                self._refuse(_hidden(topic))
        elif purity.hides_state(kind) or issubclass(kind, torch.jit.ScriptModule):
            self._refuse(_hidden(topic))
        elif issubclass(kind, ModuleType):
            name = vars(value).get("__name__")
            self._follow_names(vars(value), str(name), self._guards_for(name))
        elif kind is FunctionType and self._is_only_code(value):
            if value.__code__ in self._trace.traced or id(value.__code__) in self._trace.passed_over:
                self._visit_function(value, topic)
        else:
            if issubclass(kind, Tensor):
                self._visit_tensor(value, topic)
            elif kind is FunctionType:
                self._visit_function(value, topic)
            self._follow_contents(value, topic, guards)
            self._follow_attributes(value)

    def _is_only_code(self, function: FunctionType) -> bool:
        """Libraries keep no state on such a function. Most of what a walk finds are these."""
        is_ours = purity.is_library(function.__globals__.get("__name__"))
        return is_ours and not (vars(function) or self._trace.has_users_code)

    def _follow_attributes(self, holder: Any) -> None:
        kind = type(holder)
        if kind.__module__ == "builtins" and kind is not FunctionType:
            return
        owner = holder.__name__ if kind is FunctionType else kind.__name__
        self.structure.measure(type, holder, owner)
        self.follow(kind, owner, self.structure)
        for base in kind.__mro__:
            for name in sorted(self._names & vars(base).keys()) if "__slots__" in vars(base) else ():
                if type(vars(base)[name]) is MemberDescriptorType:
                    topic = f"{owner}.{name}"
                    self.follow(self.values.field(holder, name, topic), topic, self.values)
        if (attributes := attributes_of(holder)) is None:
            return
        self.structure.field(holder, "__dict__", owner)
        self.structure.keys(attributes, f"the attributes of {owner}")
        self._follow_names(attributes, owner, self.values)
        if issubclass(kind, nn.Module):
            for name in REGISTRIES:
                registry = self.structure.item(attributes, name, f"{owner}.{name}")
                self.structure.keys(registry, f"{owner}.{name}")
                self._follow_names(registry, owner, self.structure)
        elif not purity.is_library(kind.__module__) or kind.__module__ == "types":
            self.values.size(attributes, f"the attributes of {owner}")

    def _follow_names(self, namespace: dict[str, Any], owner: str, guards: Guards) -> None:
        for name in sorted(self._names.intersection(namespace)):
            topic, chosen = f"{owner}.{name}", self.structure if name in _MODULE_INTERNALS else guards
            self.follow(chosen.item(namespace, name, topic), topic, chosen)

    def _visit_class(self, kind: type, topic: str) -> None:
        if not purity.makes_pure_objects(kind):
            self._refuse(_hidden(topic))
        if purity.is_trusted(str(kind.__module__)) or not kind.__flags__ & 1 << 9:  # Or native, and so fixed.
            return
        guards, (members,) = self._guards_for(kind.__module__), gc.get_referents(vars(kind))
        guards.size(members, f"the attributes of {kind.__name__}")
        self._follow_names(members, kind.__name__, guards)
        for name, member in members.items():  # Operators call these, which no line names.
            if name.startswith("__") and type(member) in (FunctionType, classmethod, staticmethod):
                label = f"{kind.__name__}.{name}"
                self.follow(self.structure.item(members, name, label), label, self.structure)
        for other in (*kind.__bases__, type(kind)):
            self.follow(other, topic, guards)

    def _visit_function(self, function: FunctionType, topic: str) -> None:
        code = self.structure.field(function, "__code__", topic)
        if code in self._trace.traced:
            self._functions.add(code)
            guards = self._guards_for(function.__globals__.get("__name__"))
            for name in ("__defaults__", "__kwdefaults__"):
                self.follow(guards.field(function, name, topic), topic, guards)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if gc.get_referents(cell):
                    self.follow(guards.field(cell, "cell_contents", name), name, self.values)
        elif id(code) in self._trace.passed_over:
            self._refuse(f"it calls `{topic}` in a way that cannot be traced")

    def _visit_tensor(self, tensor: Tensor, topic: str) -> None:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or not _has_memory(tensor):
            self._refuse(f"`{topic}` is not a plain, dense tensor")
            return
        self.memory.add(memory_of(tensor))
        self.structure.measure(_layout, tensor, topic)
        hooks = self.structure.field(tensor, "_backward_hooks", f"the hooks of {topic}")
        self.follow(hooks, f"the hooks of {topic}", self.structure)

    def _require_closures(self) -> None:
        """A closure that ran must have been found, unless it was made within the call."""
        made = {each for code in self._trace.traced for each in code.co_consts if type(each) is CodeType}
        for code in self._trace.traced - self._functions - made:
            if set(code.co_freevars) - {"__class__"}:
                self._refuse(f"it runs `{code.co_name}`, whose variables cannot be found")


def attributes_of(holder: Any) -> dict[str, Any] | None:
    """Without running any code of the holder's."""
    try:
        attributes = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return None
    return attributes if isinstance(attributes, dict) else None


def _hidden(topic: str) -> str:
    return (
        f"it uses `{topic}`, whose state or effects are out of sight, as those of a generator, a clock or "
        "`print` are"
    )


def _is_too_large(value: Any) -> bool:
    if issubclass(type(value), np.ndarray):
        return value.nbytes > _MOST_ARRAY_BYTES
    return type(value) in (dict, list, set, deque) and len(value) > _MOST_OBJECTS


def _has_memory(tensor: Tensor) -> bool:
    try:
        memory_of(tensor)
    except (RuntimeError, NotImplementedError, ValueError):
        return False
    return True


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


def _array_contents(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


def _ambient_state(_: None) -> tuple[Any, ...]:
    return purity.ambient_state()
