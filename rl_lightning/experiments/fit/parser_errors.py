"""Turns the parser's page about a wrong name or value into a sentence, with the nearest match."""

import re
import sys
from collections.abc import Iterable
from typing import Any

from jsonargparse import ArgumentParser

from rl_lightning.core import argument_advice, checks
from rl_lightning.core.recipes import parameters_of
from rl_lightning.training.addon import Addon
from rl_lightning.training.lightning_package import pl
from rl_lightning.training.module import RLModule

_OUR_FLAGS = ("preset", "resume", "run_dir")
_CLASS = r"Problem with given class_path '([^']+)':\s+"


def explain(message: str, parser: ArgumentParser, arguments: list[str]) -> str:
    """What it does not recognise is passed on as it is."""
    if found := re.search(r"unrecognized arguments: --?([^\s=]+)|does not accept option '(.+)'", message):
        key = found[1] or found[2]
        return f"There is no setting {key!r}.{_nearest(key, _settings(parser, arguments))}"
    if found := re.search(_CLASS + r"Option '(.+)' is not accepted", message):
        module, _, name = found[1].rpartition(".")
        owner = getattr(sys.modules.get(module), name, object)
        if found[2] in getattr(owner, "omitted_settings", ()):
            return f"{name} has no use for {found[2]}, which would do nothing. Leave it out."
        known = [*parameters_of(owner, all_inherited=True), "class_path", "init_args"]
        hint = argument_advice.in_place_of(found[2].partition(".")[0], known, as_flag=True)
        return f"{name} has no setting {found[2]!r}.{hint or checks.suggestion(found[2], known)}"
    if found := re.search(
        rf"dot import path string: (.+)|{_CLASS}(module .* no attribute .*|No module .*)", message
    ):
        path, cause = found[1] or found[2], f" ({found[3]})" if found[3] else ""
        bases = (RLModule, Addon, pl.Callback, pl.loggers.Logger)
        names = {each.__name__ for base in bases for each in _subclasses(base)}
        name = path.rpartition(".")[2]
        full = [each for each in names if each.lower() == f"{name}module".lower()]
        hint = f" Did you mean {full[0]!r}?" if full else checks.suggestion(name, names)
        return f"There is no class {path!r}{cause}.{hint or ' Name your own as in my_file.MyClass.'}"
    keys, kinds = (
        re.findall(r'Parser key "(.+)":', message),
        re.findall(r"Expected a <class '(\w+)'>", message),
    )
    value = re.search(r"(?:Got|Given) value: (.*)", message)
    if keys and value and keys[-1].endswith("sizes"):
        return f"{'.'.join(keys)} takes a list of layer widths such as [64,64], not {value[1]!r}."
    if keys and value and (kinds := [kind for kind in dict.fromkeys(kinds) if kind != "NoneType"]):
        return f"{'.'.join(keys)} takes {' or '.join(kinds)} values, not {value[1]!r}."
    return message


def _nearest(key: str, known: list[str]) -> str:
    """A key that only lacks its section, as `gamma` does, is nearer than any misspelling."""
    misplaced = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    if misplaced:
        return f" Did you mean {misplaced[0]!r}?"
    ends = [name.rpartition(".")[2] for name in known]
    hint = argument_advice.in_place_of(key.rpartition(".")[2], ends, as_flag=True)
    return hint or checks.suggestion(key, known)


def _settings(parser: Any, arguments: list[str]) -> list[str]:
    own = parser._subcommands_action.choices[arguments[0]]
    keys = [action.dest for action in own._actions if not action.dest.endswith("help")]
    named = [each for each in _subclasses(RLModule) if each.__name__ in " ".join(arguments)]
    return [
        *(f"model.{name}" for each in named for name in parameters_of(each, all_inherited=True)),
        *reversed(keys),
        *_OUR_FLAGS,
    ]


def _subclasses(base: type) -> Iterable[type]:
    each: type
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)
