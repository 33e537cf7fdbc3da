"""The code that a config names. One that `--resume` finds may name only what the command names too."""

import os
import re
from collections.abc import Iterator
from typing import Any

import torch

import rl_lightning
from rl_lightning import callbacks
from rl_lightning.experiments.run_config import SECTIONS
from rl_lightning.training.lightning_package import pl

_TEXT = re.compile(
    r"(data\.(path|prefill|affinity|sampler_device)|snapshot\.(dirpath|monitor)|evaluation\.name"
    r"|trainer\.(max_time|devices)|trainer\.callbacks\.init_args\.(monitor|dirpath|filename|folder|name))"
)
_OF_CLASSES = re.compile(r"trainer\.(callbacks|logger|plugins)|model\.init_args\.addons")
_OF_CHECKPOINTS = ("model.init_args.encoder", "model.init_args.encoder.path")
_WORDS = re.compile(r"[\w+/ ,-]*")
_SCHEDULE = re.compile(r"(auto_|linear:)[-+\d.:eE]+")
# An env may import what an argument names, and the parser reads text that looks like YAML.
_IMPORTABLE = re.compile(r"[^\W\d]\w*(\.\w+)+|.*[:{].*", re.DOTALL)


def named_code(config: dict[str, Any]) -> set[tuple[str, str]]:
    """Each setting, with its value, that could make the parser or a constructor import or call something.

    The parser finds classes in many forms, so all text counts that is not plainly harmless.
    """
    return {found for name in SECTIONS for found in _search(name, config.get(name))}


def _search(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, each in value.items():
            if not (_is_for_env(name) or str(key).isidentifier()):
                yield name, str(key)
            yield from _search(f"{name}.{key}", each)
    elif isinstance(value, list):
        for each in value:
            yield from _search(name, each)
    elif isinstance(value, str) and not _is_harmless(name, value):
        yield name, value


def _is_harmless(name: str, text: str) -> bool:
    if name.endswith(".class_path"):
        return text in _stock_classes() and not _is_for_env(name)
    if name in SECTIONS or _OF_CLASSES.fullmatch(name):
        return False
    if _is_for_env(name):
        return not _IMPORTABLE.fullmatch(text)
    if _TEXT.fullmatch(name):
        return "class_path" not in text
    if name.endswith(".env"):
        return bool(_WORDS.fullmatch(text))
    if name.endswith((".encoder", ".encoder.path", ".optimizer")):
        return bool(_WORDS.fullmatch(text)) or text in _stock_classes() or _is_checkpoint(name, text)
    if name.endswith(".activation_fn"):
        text = text.removeprefix("torch.nn.")
    is_file_of_settings = os.path.isfile(text)
    return bool(_WORDS.fullmatch(text) or _SCHEDULE.fullmatch(text)) and not is_file_of_settings


def _is_for_env(name: str) -> bool:
    return "env_kwargs" in name.split(".")


def _is_checkpoint(name: str, text: str) -> bool:
    return name in _OF_CHECKPOINTS and text.endswith(".ckpt") and not set(text) & set(":{")


def _stock_classes() -> set[str]:
    """Ours, torch's optimisers and Lightning's callbacks, all of which are loaded anyway."""
    return {
        f"{package.__name__}.{name}"
        for package in (rl_lightning, callbacks, torch.optim, pl.callbacks)
        for name in package.__all__
        if name[0].isupper()
    }
