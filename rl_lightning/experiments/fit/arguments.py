"""Reads presets, configs and numbers by our own rules, before the parser and its slow imports."""

import os
import re
from collections.abc import Sequence
from typing import Any

from rl_lightning.core import checks, configs, redaction
from rl_lightning.experiments import presets, run_config

_TEXT_OPTIONS = ("dir", "path", "name", ".env", ".monitor")
_WIDTHS = re.compile(r"[(\[]?[1-9]\d*([, ]+[1-9]\d*)*,?[)\]]?")
_TELLING_SETTINGS = {
    "data.path": "OfflineDataModule",
    **dict.fromkeys(("data.tasks", "data.held_out", "data.show_task"), "MultiTaskDataModule"),
}


def take_option(arguments: Sequence[str], option: str) -> tuple[list[str], list[str]]:
    """The values given for `option`, and the other arguments."""
    values, others = [], []
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name == option:
            values.append(value if equals else next(remaining, ""))
        else:
            others.append(argument)
    return values, others


def expand(arguments: Sequence[str]) -> list[str]:
    """`--preset NAME` becomes a leading `--config`, so that every other argument overrides it."""
    names, others = take_option(arguments, "--preset")
    if len(names) > 1:
        raise ValueError(f"Give one --preset, not {' and '.join(names)}.")
    expanded = [as_config(configs.read(presets.find(name))) for name in names]
    while others:
        option, equals, value = others.pop(0).partition("=")
        if option.startswith("-") and not equals and others and not others[0].startswith(("--", "-h")):
            equals, value = "=", others.pop(0)
        if _is_widths(option):  # The shell splits `[64, 64]`.
            while others and _WIDTHS.fullmatch(others[0]):
                value += f" {others.pop(0)}"
        if option in ("--config", "-c") and equals:
            is_inline = value.startswith("{") and not os.path.exists(value)
            settings = configs.parse(value, option) if is_inline else configs.read_with_parts(value)
            settings = run_config.upgraded(settings or {}, option if is_inline else value)
            expanded += [as_config(settings)] if settings else []
        elif option.endswith(".help"):
            expanded += [option, value] if equals else [option]
        else:
            expanded.append(option + equals + _plain(option, value))
    return expanded


def as_config(settings: dict) -> str:
    return "--config=" + configs.dump(_tidied("", settings), on_one_line=True)


def _plain(option: str, value: str) -> str:
    """The value in a spelling that the parser reads as we do."""
    if option.endswith(_TEXT_OPTIONS):
        return value
    if option in ("--model", "--data", "--trainer") and value.endswith((".yaml", ".yml")):
        section = option.removeprefix("--")
        settings = run_config.upgraded({section: configs.read(value)}, value)[section]
        return configs.dump(_tidied(option, settings), on_one_line=True)
    is_widths = _is_widths(option) and _WIDTHS.fullmatch(value)
    parsed = _tidied(option, value if is_widths else configs.parse_word(value, option))
    return value if isinstance(parsed, str) else configs.dump(parsed, on_one_line=True)


def _is_widths(name: str) -> bool:
    return name.endswith("hidden_sizes") and not redaction.may_hold_secrets(name)


def _tidied(name: str, value: Any) -> Any:
    """With `64,64` as the list that is meant. It checks a seed, which Lightning would not name."""
    if redaction.may_hold_secrets(name):  # They are passed on as they are.
        return value
    if isinstance(value, dict):
        return {key: _tidied(str(key), part) for key, part in value.items()}
    if isinstance(value, list):
        return [_tidied("", part) for part in value]
    if _is_widths(name) and isinstance(value, str):
        return [int(width) for width in re.findall(r"\d+", value)] if _WIDTHS.fullmatch(value) else value
    # The parser takes a flag's first letters for the whole, as in --seed.
    is_seed = name == "seed_everything" or (name.startswith("--see") and "--seed_everything".startswith(name))
    if is_seed and isinstance(value, int | float) and not 0 <= value < 2**32:
        raise ValueError(
            f"{name} must be a whole number of at least 0 and below 2**32, not {value}. Leave it out for a "
            "random seed."
        )
    return value


def choose_data(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """The name of the DataModule that expanded arguments are for, and the arguments without that name.

    A setting that only one DataModule has is enough to choose it.
    """
    name, others = None, []
    settings: dict[str, Any] = {}
    for argument in arguments:
        option, _, value = argument.partition("=")
        if option == "--data" and (named := value.removeprefix("rl_lightning.")).isidentifier():
            name = checks.choice(
                "--data", named, ["SamplerDataModule", *dict.fromkeys(_TELLING_SETTINGS.values())]
            )
            continue
        others.append(argument)
        if option in ("--config", "--data") and value.startswith("{"):
            parsed = configs.parse(value, option)
            settings |= configs.flatten(parsed if option == "--config" else {"data": parsed})
        else:
            settings[option.removeprefix("--").removesuffix("+")] = value
    told = (kind for setting, kind in _TELLING_SETTINGS.items() if setting in settings)
    return name or next(told, "SamplerDataModule"), others
