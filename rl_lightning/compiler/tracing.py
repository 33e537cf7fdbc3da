"""Finds out which lines of Python a function runs, and so which names it can read or write."""

import builtins
import dis
import functools
import gc
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn

from rl_lightning.compiler import purity

NAMED_ACCESS = ("getattr", "hasattr", "setattr", "delattr")
# They only look a name up in a module's registries, which `reach` does for every name.
_REGISTRY_ACCESS = {id(nn.Module.__getattr__.__code__), id(nn.Module.__setattr__.__code__)}
_ONE_AT_A_TIME = threading.RLock()  # The builtins belong to all threads.

Tracer = Callable[[FrameType, str, Any], Any]


@dataclass
class Trace:
    """Only the lines that ran count, so a branch that is switched off may hold anything."""

    attributes: set[str] = field(default_factory=set)
    globals: dict[tuple[int, str], dict[str, Any]] = field(default_factory=dict)
    """Each global's namespace, by that namespace's id and the name."""
    imports: set[str] = field(default_factory=set)
    traced: set[CodeType] = field(default_factory=set)
    passed_over: dict[int, CodeType] = field(default_factory=dict)
    """What ran untraced, on behalf of trusted code, by its id."""
    has_users_code: bool = False
    obstacle: str | None = None

    def covers(self, other: "Trace") -> bool:
        return (
            other.attributes <= self.attributes
            and other.globals.keys() <= self.globals.keys()
            and other.imports <= self.imports
            and other.traced <= self.traced
        )


@contextmanager
def tracing(watch_values: Callable[[], AbstractContextManager[Any] | None]) -> Iterator[Trace]:
    """The trace is whole when the block has ended.

    Args:
        watch_values: gives a context for a traced function to run in, if it needs one.
    """
    tracer = _Tracer(watch_values)
    with _ONE_AT_A_TIME, ExitStack() as stack:
        if gc.isenabled():  # A collection would run the finalisers of unrelated objects.
            gc.disable()
            stack.callback(gc.enable)
        stack.callback(vars(builtins).update, tracer.stock_access)
        vars(builtins).update(tracer.noted_access)
        earlier = sys.gettrace()
        sys.settrace(tracer.on_call)
        try:
            yield tracer.trace
        finally:
            if sys.gettrace() is tracer.on_call:
                sys.settrace(earlier)
            else:
                tracer.trace.obstacle = "a debugger has started in it"
    tracer.finish()


class _Tracer:
    def __init__(self, watch_values: Callable[[], AbstractContextManager[Any] | None]) -> None:
        self.trace = Trace()
        self._watch_values = watch_values
        # By the ids of the code and of its globals, as hashing code is slow.
        self._lines: dict[tuple[int, int], set[int | None]] = {}
        self._functions: list[tuple[CodeType, dict[str, Any]]] = []
        self._contexts: dict[FrameType, AbstractContextManager[Any]] = {}
        self._import: FrameType | None = None
        self.stock_access = {name: vars(builtins)[name] for name in NAMED_ACCESS}
        self.noted_access = {name: self._noting(access) for name, access in self.stock_access.items()}
        # Bound once, so that `is` can tell them.
        self.on_call: Tracer = self._on_call
        self._on_line: Tracer = self._note_line

    def _noting(self, access: Callable[..., Any]) -> Callable[..., Any]:
        def noted(holder: Any, name: str, /, *rest: Any) -> Any:
            if sys._getframe(1).f_trace is self._on_line:
                self.trace.attributes.add(name)
            return access(holder, name, *rest)

        return noted

    def finish(self) -> None:
        trace = self.trace
        for (code, namespace), lines in zip(self._functions, self._lines.values(), strict=True):
            names = _names_by_line(code)
            trace.traced.add(code)
            trace.attributes.add(code.co_name)  # Native code may have called it by that name.
            trace.has_users_code |= not purity.is_library(namespace.get("__name__"))
            for line in lines & names.keys():
                trace.attributes |= names[line].attributes
                trace.imports |= names[line].imports
                trace.globals |= {(id(namespace), name): namespace for name in names[line].globals}

    def _on_call(self, frame: FrameType, event: str, value: Any) -> Tracer | None:
        if self._import is not None:
            return None
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if purity.is_trusted(module) or id(code) in _REGISTRY_ACCESS:
            if code.co_name == "_find_and_load":  # A module is imported once, whoever asks for it.
                self._import = frame
                vars(builtins).update(self.stock_access)  # It may keep them.
                return self._await_import
            return None
        is_from_trusted = frame.f_back is not None and frame.f_back.f_trace is not self._on_line
        if is_from_trusted and code is nn.Module.register_buffer.__code__:  # For `self.buffer = ...`.
            return None
        if is_from_trusted and purity.supports_trusted(module):
            self.trace.passed_over[id(code)] = code
            return None
        if (key := (id(code), id(frame.f_globals))) not in self._lines:
            self._lines[key] = {None, code.co_firstlineno}
            self._functions.append((code, frame.f_globals))
        if (context := self._watch_values()) is not None:
            self._contexts[frame] = context
            context.__enter__()
        return self._on_line

    def _note_line(self, frame: FrameType, event: str, value: Any) -> Tracer:
        self._lines[id(frame.f_code), id(frame.f_globals)].add(frame.f_lineno)
        if event == "return" and frame in self._contexts:
            self._contexts.pop(frame).__exit__(None, None, None)
        return self._on_line

    def _await_import(self, frame: FrameType, event: str, value: Any) -> Tracer:
        if event == "return":
            self._import = None
            vars(builtins).update(self.noted_access)
        return self._await_import


class _Names(NamedTuple):
    attributes: set[str]
    globals: set[str]
    imports: set[str]


@functools.lru_cache(maxsize=4096)
def _names_by_line(code: CodeType) -> dict[int | None, _Names]:
    line_of = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    found: defaultdict[int | None, _Names] = defaultdict(lambda: _Names(set(), set(), set()))
    for each in dis.get_instructions(code):
        names = found[line_of.get(each.offset)]
        if each.opname == "IMPORT_NAME":
            names.imports.add(each.argval)
        elif each.opcode in dis.hasname:
            is_global = "GLOBAL" in each.opname or "NAME" in each.opname
            (names.globals if is_global else names.attributes).add(each.argval)
        elif each.opname == "MATCH_CLASS":
            names.attributes.add("__match_args__")
    # These take attributes' names as text.
    constants = (each for value in code.co_consts for each in (value if type(value) is tuple else [value]))
    texts = {each for each in constants if isinstance(each, str)}
    for names in found.values():
        if names.attributes & {"__getattribute__", "__setattr__", "__match_args__"}:
            names.attributes.update(texts)
        if names.attributes & {"format", "format_map"}:  # As in "{0.gain}".
            names.attributes.update(re.findall(r"\.(\w+)", " ".join(texts)))
    return dict(found)
