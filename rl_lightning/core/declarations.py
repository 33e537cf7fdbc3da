"""A setting is declared once, in a class's body. Its check, its signature and its help follow from that."""

import dataclasses
import enum
import inspect
import math
import textwrap
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.schedules import ScheduleLike, number_or_schedule

REQUIRED = inspect.Parameter.empty


class Stage(enum.IntEnum):
    """How far an object has come. When a run ends it falls back, but what is built stays so."""

    CONSTRUCTED = 0
    BUILT = 1
    SET_UP = 2
    TRAINING = 3


@dataclasses.dataclass(frozen=True)
class Setting:
    default: Any
    description: str = ""
    kind: Any = None
    low: float | None = None
    high: float = math.inf
    scheduled: bool = False
    until: str | None = None
    check: Callable[[str, Any], Any] | None = None
    accepts: Any = None
    attribute: str | None = None
    positional: bool = False
    for_training: bool = False
    names_code: bool = False
    must_match: bool = False

    @property
    def fixed_from(self) -> Stage | None:
        return None if self.until is None else Stage[self.until.upper()]

    @property
    def is_assignable(self) -> bool:
        return self.until != "constructed"

    @property
    def annotation(self) -> Any:
        """The type in the signature, which the command line goes by."""
        if self.accepts is not None or self.scheduled:
            return self.accepts or ScheduleLike
        kind, is_optional = _without_none(self.kind)
        if typing.get_origin(kind) is Literal:
            kind = type(typing.get_args(kind)[0])
        else:
            kind = {int: Count, tuple[int, ...]: Sequence[int]}.get(kind, kind)
        return kind | None if is_optional else kind

    def checked(self, name: str, value: Any) -> Any:
        """What the attribute holds when the setting is given `value`."""
        if self.check is not None:
            return self.check(name, value)
        low, (kind, is_optional) = -math.inf if self.low is None else self.low, _without_none(self.kind)
        if self.scheduled:
            return number_or_schedule(name, value, low, self.high)
        if is_optional and value is None:
            return None
        if kind is bool:
            return checks.flag(name, value)
        if kind is int:
            return checks.count(name, value, 1 if self.low is None else int(low), self.high)
        if kind is float:
            return checks.number(name, value, low, self.high)
        if typing.get_origin(kind) is Literal:
            options = typing.get_args(kind)
            return options[options.index(checks.choice(name, value, options))]
        return checks.sizes(name, value) if kind == tuple[int, ...] else value


def setting(
    default: Any,
    description: str | None = None,
    *,
    low: float | None = None,
    high: float | None = None,
    scheduled: bool | None = None,
    until: Literal["constructed", "built", "set_up", "training"] | None = None,
    check: Callable[[str, Any], Any] | None = None,
    accepts: Any = None,
    attribute: str | None = None,
    positional: bool | None = None,
    for_training: bool | None = None,
    names_code: bool | None = None,
    must_match: bool | None = None,
) -> Any:
    """Declare a setting in the body of a module or an addon: `tau: float = setting(0.005, "...", high=1)`.

    It becomes an argument of the constructor, a flag of the command line and a part of each checkpoint. Its
    annotation says how it is checked: `bool`, `int` (at least 1), `float`, `tuple[int, ...]` for sizes, a
    `Literal`, or one of those `| None`. A subclass changes an inherited default by `tau = 0.02`, and anything
    else by another `setting`, which keeps whatever it leaves out.

    Args:
        description: for `help`.
        low: the least value of a number.
        high: the greatest.
        scheduled: it takes a schedule too. In a run the attribute then is a tensor with the present value.
        until: the stage from which it can no longer be assigned. What sizes a network is "built".
        check: replaces the usual one. It gets the name and the value, and returns what the attribute holds.
        accepts: the type in the signature, where that is not the attribute's.
        attribute: where the value is kept, if its name is taken.
        positional: it may be passed by its place.
        for_training: a policy acts without it, so a checkpoint loads even if it could not hold the value.
        names_code: `check` imports what a string names, so a checkpoint holds the result and never a string.
        must_match: it changes what the weights mean but not their shapes, so a checkpoint must agree on it.
    """
    options = {name: value for name, value in locals().items() if value is not None}
    if until is not None:
        checks.choice("until", until, [stage.name.lower() for stage in Stage])
    return _Declaration(options | {"default": default})


@dataclasses.dataclass
class _Declaration:
    options: dict[str, Any]


def take_declarations(owner: type) -> dict[str, dict[str, Any]]:
    """Remove them from the class's body, where they would hide a network of the same name."""
    declared = {name: each.options for name, each in vars(owner).items() if isinstance(each, _Declaration)}
    if not declared:
        return {}
    annotations = {name: kind for name, kind in inspect.get_annotations(owner).items() if name in declared}
    holder = type("Holder", (), {"__annotations__": annotations, "__module__": owner.__module__})
    kinds = typing.get_type_hints(holder)
    for name in declared:
        delattr(owner, name)
    return {name: each | ({"kind": kinds[name]} if name in kinds else {}) for name, each in declared.items()}


def inherit(owner: type) -> tuple[dict[str, Setting], frozenset[str]]:
    """All the settings of a class, its own first, and the names of those that it omits."""
    settings: dict[str, Setting] = {}
    omitted: set[str] = set()
    for each in reversed(owner.__mro__):
        body = vars(each)
        for name in settings.keys() & body.keys():
            if not hasattr(type(body[name]), "__get__"):  # Not a method or a property.
                settings[name] = dataclasses.replace(settings[name], default=body[name])
        own = {
            name: dataclasses.replace(
                settings.get(name, Setting(None, kind=type(options["default"]))), **options
            )
            for name, options in body.get("_declarations", {}).items()
        }
        settings = own | settings | own
        omitted = omitted - own.keys() | set(body.get("omits", ()))
    for name in omitted:
        checks.choice(f"Each name in {owner.__name__}.omits", name, list(settings))
    return settings, frozenset(omitted)


def settings_before(owner: type, version: int) -> dict[str, Any]:
    """Those that a class's networks had in that version of the checkpoints' format."""
    omitted = getattr(owner, "omitted_settings", ())
    return {
        name: value
        for each in reversed(owner.__mro__)
        for since, values in vars(each).get("settings_before", {}).items()
        for name, value in values.items()
        if version < since and name not in omitted
    }


def signature_of(settings: Mapping[str, Setting]) -> inspect.Signature:
    by_place, by_name = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter(
            name, by_place if each.positional else by_name, default=each.default, annotation=each.annotation
        )
        for name, each in settings.items()
    ]
    parameters.sort(key=lambda each: each.kind)
    return inspect.Signature([inspect.Parameter("self", by_place), *parameters], return_annotation=None)


def with_arguments(docstring: str | None, settings: Mapping[str, Setting]) -> str | None:
    entries = [
        textwrap.fill(f"{name}: {each.description}", 100, initial_indent="    ", subsequent_indent=" " * 8)
        for name, each in settings.items()
    ]
    return "\n".join([inspect.cleandoc(docstring or ""), "", "Args:", *entries]) if entries else docstring


def _without_none(kind: Any) -> tuple[Any, bool]:
    options = typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else ()
    others = [each for each in options if each is not type(None)]
    return (others[0], True) if len(options) == 2 and len(others) == 1 else (kind, False)
