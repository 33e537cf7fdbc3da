"""Constructor arguments as plain data, and back, without letting a file choose code to run."""

import contextlib
import functools
import importlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

from rl_lightning.core import argument_advice, checks

FactoryLike = str | dict | Callable[..., Any]
"""A callable, its import path, or `{"class_path": PATH, "init_args": {...}}` as YAML writes it."""

Class = TypeVar("Class", bound=type)

_TAG = "__recipe__"
_MISSING = {_TAG: "missing"}
_SCRIPT_NAMES = ("__main__", "__mp_main__")  # The second is a script's name in the ranks that it spawns.
_named_scripts: list[ModuleType] = []


class UnresolvedError(Exception):
    """A stored value that only the user can supply."""


class RemembersArguments:
    """Keeps the arguments that an object was made with, so that a checkpoint can make it again."""

    init_arguments: dict[str, Any]
    assigned_settings: Mapping[str, Any] = {}
    """Those that were assigned later, and that must be assigned again after the constructor."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _remembering(cls, cls.__init__)  # type: ignore[method-assign]


def _remembering(owner: type, init: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(init)

    @functools.wraps(init)
    def remember(self: Any, *args: Any, **kwargs: Any) -> None:
        if "init_arguments" not in vars(self):  # The outermost call is the user's.
            # Defaults are stored too, so that a later change of default leaves old checkpoints as they were.
            defaults = _defaults(owner)
            positional = dict(zip(list(signature.parameters)[1:], args, strict=False))
            vars(self)["init_arguments"] = {**defaults, **positional, **kwargs}
        init(self, *args, **kwargs)

    return remember


def parameters_of(owner: Any, all_inherited: bool = False) -> dict[str, inspect.Parameter]:
    """Those of its constructor. With `all_inherited`, suppose that `**settings` go to the parent's."""
    if owner is object or not inspect.isclass(owner):
        return {}
    parameters = dict(inspect.signature(owner.__init__).parameters)
    named = {name: each for name, each in parameters.items() if each.kind is not each.VAR_KEYWORD}
    hands_on = named != parameters and all_inherited
    return parameters_of(owner.__base__, all_inherited) | named if hands_on else parameters


def _defaults(owner: type) -> dict[str, Any]:
    return {name: each.default for name, each in parameters_of(owner).items() if is_plain(each.default)}


def refuse_unknown(owner: type, args: Sequence[Any], kwargs: Iterable[str]) -> None:
    """Arguments that the constructor does not take, with what to write in their place."""
    known = parameters_of(owner)
    takes_args = any(each.kind < each.KEYWORD_ONLY for each in list(known.values())[1:])
    if args and not takes_args and isinstance(args[0], str) and args[0].endswith("Policy"):
        raise TypeError(
            f"{owner.__name__} takes no {args[0]!r}: its networks follow from the observation space. Give "
            "the env to a SamplerDataModule, and settings by name."
        )
    if not any(each.kind is each.VAR_KEYWORD for each in known.values()):
        for name in kwargs:
            if name not in known:
                hint = argument_advice.in_place_of(name, known) or checks.suggestion(name, known)
                raise TypeError(f"{owner.__name__} has no argument {name!r}.{hint}")


def refusing_unknown(owner: Class) -> Class:
    """`refuse_unknown` for a class that does not remember its arguments."""
    init = vars(owner)["__init__"]

    @functools.wraps(init)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        refuse_unknown(owner, args, kwargs)
        init(self, *args, **kwargs)

    owner.__init__ = construct  # type: ignore[misc]
    return owner


def is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    if type(value) is dict:
        return _TAG not in value and is_plain(list(value.items()))
    return value is None or type(value) in (bool, int, float, str)


def import_path(target: Any) -> str:
    return f"{target.__module__}:{target.__qualname__}"


def import_factory(name: str, factory: FactoryLike) -> Callable[..., Any]:
    """The callable that a user has named. This imports, so it is never given a checkpoint's words."""
    if isinstance(factory, Mapping):
        if "class_path" not in factory or set(factory) - {"class_path", "init_args"}:
            raise ValueError(f"{name} takes the keys class_path and init_args, not {list(factory)}.")
        return functools.partial(
            import_factory(name, factory["class_path"]), **factory.get("init_args") or {}
        )
    if isinstance(factory, str):
        module, _, attribute = factory.replace(":", ".").rpartition(".")
        try:
            factory = getattr(importlib.import_module(module), attribute)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"{name}={factory!r} is not an importable 'module.name': {error}") from error
    if not callable(factory) or isinstance(factory, torch.nn.Module | torch.optim.Optimizer):
        raise TypeError(
            f"{name} must be a class or a function that makes one, not a {type(factory).__name__}."
        )
    return factory


def describe(value: Any) -> Any:
    """`value` in builtin types. What has no name (a lambda, an arbitrary object) is marked as missing."""
    if is_plain(value) or type(value) is torch.Tensor:
        return value
    if isinstance(value, np.generic):
        return describe(value.item())
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_TAG: "array", "values": value.tolist(), "dtype": value.dtype.name}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, RemembersArguments):
        arguments = describe(getattr(value, "init_arguments", {}))
        instance = {_TAG: "instance", "of": describe(type(value)), "arguments": arguments}
        return instance | describe_assigned(value)
    if isinstance(value, functools.partial) and not value.args:
        return {_TAG: "partial", "of": describe(value.func), "arguments": describe(value.keywords)}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, Mapping) and is_plain(list(value)) and _TAG not in value:
        return {key: describe(item) for key, item in value.items()}
    if (inspect.isclass(value) or inspect.isfunction(value)) and "<" not in value.__qualname__:
        return {_TAG: "name", "path": import_path(value)}
    return dict(_MISSING)


def is_missing(described: Any) -> bool:
    return described == _MISSING


def describe_assigned(owner: RemembersArguments) -> dict[str, Any]:
    return {"assigned": describe(owner.assigned_settings)} if owner.assigned_settings else {}


def resolve(stored: Any, instances_of: type | tuple[type, ...] = ()) -> Any:
    """The value that `describe` described. Imports nothing, and constructs only `instances_of`."""
    if isinstance(stored, list | tuple):
        return type(stored)(resolve(item, instances_of) for item in stored)
    if not isinstance(stored, dict):
        return stored
    kind = stored.get(_TAG)
    if kind is None:
        return {key: resolve(item, instances_of) for key, item in stored.items()}
    if kind == "array":
        return np.array(stored["values"], stored["dtype"])
    if kind == "name":
        return find_imported(stored["path"])
    if kind in ("partial", "instance"):
        target, arguments = resolve([stored["of"], stored["arguments"]], instances_of)
        if kind == "partial":
            return functools.partial(target, **arguments)
        if inspect.isclass(target) and issubclass(target, instances_of):
            instance: Any = target(**arguments)
            if "assigned" in stored:
                instance.assign_settings(resolve(stored["assigned"]))
            return instance
    raise UnresolvedError("it was a lambda, a local definition or an object, which a checkpoint cannot hold")


def look_up(path: str) -> Any:
    """Whatever has that name in a module that is already loaded. The caller judges whether to trust it."""
    module_name, _, qualified_name = path.partition(":")
    target: Any = sys.modules.get(module_name)
    package = sys.modules["rl_lightning"]
    if module_name.startswith("rl_lightning.") and qualified_name in package.__all__:
        # A public name outlives any move of its file.
        target = sys.modules[getattr(package, qualified_name).__module__]
    is_scripts = module_name in _SCRIPT_NAMES
    target = _find_in_scripts(qualified_name) if is_scripts else _find_in(target, qualified_name)
    if target is None:
        raise UnresolvedError(f"{qualified_name} has not been imported from {module_name}")
    return target


def find_imported(path: str) -> Any:
    """A network or optimiser class, or a function of the user's own, from a module that is already loaded.

    Being imported is not enough: `os.system` always is.
    """
    target = look_up(path)
    if inspect.isclass(target) and issubclass(target, torch.nn.Module | torch.optim.Optimizer):
        return target
    if inspect.isfunction(target) and _is_users_own(target):
        return target
    raise UnresolvedError(f"{path} is neither a network, an optimiser nor a function of your own")


@contextlib.contextmanager
def standing_in_for_script(modules: Sequence[ModuleType]) -> Iterator[None]:
    """What a checkpoint knows only as a part of `__main__` is looked for in these."""
    _named_scripts[:] = modules
    try:
        yield
    finally:
        _named_scripts.clear()


def _find_in(target: Any, qualified_name: str) -> Any:
    for name in qualified_name.split("."):
        target = getattr(target, "__dict__", {}).get(name)  # Not getattr: a lazy module would import.
    return target


def _find_in_scripts(qualified_name: str) -> Any:
    scripts = _named_scripts or [sys.modules["__main__"]]
    found = {id(each): each for script in scripts if (each := _find_in(script, qualified_name)) is not None}
    names = " and ".join(script.__name__ for script in scripts)
    if len(found) > 1:
        raise UnresolvedError(
            f"{names} each have a {qualified_name}. Give --import only the training script's"
        )
    if found:
        return found.popitem()[1]
    said = f"{qualified_name} was defined in the training script and has not been imported"
    if _named_scripts:
        raise UnresolvedError(
            f"{said} with {names}. It must be defined at the top level of a file that --import names, "
            'outside `if __name__ == "__main__":`'
        )
    raise UnresolvedError(
        f"{said}. For a script train.py, that takes `--import train.py`, or in Python "
        f"`from train import {qualified_name.partition('.')[0]}`"
    )


def _is_users_own(function: Callable[..., Any]) -> bool:
    if function.__module__ == "__main__":
        return True
    file = getattr(sys.modules.get(function.__module__), "__file__", None)
    if file is None or function.__module__.partition(".")[0] == "rl_lightning":
        return False
    file = os.path.realpath(file)
    is_installed = {"site-packages", "dist-packages"} & set(file.split(os.sep))
    return not is_installed and not file.startswith(os.path.realpath(sysconfig.get_path("stdlib")) + os.sep)
