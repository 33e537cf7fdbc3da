"""Lays settings over a config, as later arguments of `fit` do."""

from typing import Any

_OF_A_CLASS = ("class_path", "init_args", "dict_kwargs")


def overlaid(config: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The keys of `settings` may be dotted. Neither argument is changed."""
    for key, value in sorted(settings.items(), key=lambda pair: str(pair[0]).count(".")):
        config = _merged(config, _nested(str(key).split("."), value))
    return config


def _nested(path: list[str], value: Any) -> Any:
    for part in reversed(path):
        value = {part: value}
    return value


def _merged(old: Any, new: Any, key: str = "") -> Any:
    is_model = key == ".model"
    if is_model and isinstance(new, str):
        new = {"class_path": new}
    if isinstance(old, str) and isinstance(new, dict) and key == ".model.init_args.encoder":
        old = {"path" if {"path", "frozen"} & set(new) else "class_path": old}
    if not isinstance(new, dict):
        return new
    old = old if isinstance(old, dict) else {}
    if is_model or "class_path" in old:
        loose = {name: value for name, value in new.items() if name not in _OF_A_CLASS}
        new = {name: new[name] for name in _OF_A_CLASS if new.get(name)}
        if loose:
            new["init_args"] = {**new.get("init_args", {}), **loose}
        if not is_model and new.get("class_path", old["class_path"]) != old["class_path"]:
            old = {}
    merged = dict(old)
    for name, value in new.items():
        # Under `model` or `data`, a dot still separates. Deeper, it may be part of an env's own key.
        head, *rest = name.split(".") if isinstance(name, str) and key.count(".") == 1 else [name]
        merged[head] = _merged(merged.get(head), _nested(rest, value), f"{key}.{head}")
    return merged
