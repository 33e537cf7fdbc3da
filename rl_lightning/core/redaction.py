"""Keeps passwords, tokens and keys out of what is stored and logged."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

PLACEHOLDER = "<secret>"

_PASSWORD = re.compile(r"(password|passwd|passphrase|(^|_)(pwd|pass))$")
_SECRET = re.compile(
    r"(secrets?|credentials?|creds|authorization|bearer|cookies?|(^|_)(auth|jwt|sig|signature))$"
    r"|(api|access|secret|private|auth|app|client|licen[cs]e|account|subscription|signing|ssh)_?keys?(_id)?$"
    r"|(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!end_)(?<!stop_)(?<!mask_)(?<!start_)token$"
)
_LIKE_A_KEY = re.compile(r"(?=.*\d)[\w+/=-]{12,}")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]+)=([^&;\s]+)")


def is_secret(name: Any, value: Any) -> bool:
    """Numbers, flags and words pass where they may be part of a task, as in `secret=7` or `key="image"`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", str(name)).lower()
    if isinstance(value, str | bytes):
        is_key = words.rpartition("_")[2] == "key" and bool(_LIKE_A_KEY.fullmatch(str(value)))
        return bool(value) and bool(is_key or _PASSWORD.search(words) or _SECRET.search(words))
    if isinstance(value, Mapping | list | tuple):
        return any(
            is_secret(name, part) for part in (value.values() if isinstance(value, Mapping) else value)
        )
    return type(value) is int and bool(_PASSWORD.search(words) or re.search(r"(api_?key|_token)$", words))


def redact(value: Any) -> Any:
    """A copy of nested dicts and lists, with the placeholder for each secret, also inside URLs."""
    if isinstance(value, Mapping):
        return {name: PLACEHOLDER if is_secret(name, part) else redact(part) for name, part in value.items()}
    if type(value) in (list, tuple):
        # As in a pair of a header's name and value, or a flag and its value.
        return type(value)(
            PLACEHOLDER if _announces_secret(value, place) else redact(part)
            for place, part in enumerate(value)
        )
    if type(value) is str:
        return _ASSIGNMENT.sub(_redact_assignment, _URL_CREDENTIALS.sub(PLACEHOLDER, value))
    return value


def may_hold_secrets(setting: str) -> bool:
    """Whether it has the arguments of the user's own env, wrappers or sampler."""
    return bool(re.search(r"env_kwargs|\b(wrappers|sampler)\b", setting))


def redact_env_kwargs(config: Any) -> Any:
    """A copy of a config in which every setting that `may_hold_secrets`, however deep, is redacted."""
    if isinstance(config, Mapping):
        return {
            name: _redact_setting(name, part) if may_hold_secrets(str(name)) else redact_env_kwargs(part)
            for name, part in config.items()
        }
    return [redact_env_kwargs(part) for part in config] if isinstance(config, list) else config


def redact_arguments(arguments: Sequence[str]) -> list[str]:
    """Of a command line."""
    redacted = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        flag, equals, text = word.partition("=")
        if word.startswith("--") and equals:
            redacted.append(f"{flag}={_redact_word(flag, text)}")
        else:
            redacted.append(
                _redact_word(before, word) if before.startswith("--") and "=" not in before else word
            )
    return redacted


def find_missing(kwargs: Mapping[Any, Any]) -> list[str]:
    """The dotted names of the values that hold a placeholder."""
    missing = []
    for name, value in kwargs.items():
        if isinstance(value, Mapping):
            missing += [f"{name}.{inner}" for inner in find_missing(value)]
        elif _has_placeholder(value):
            missing.append(str(name))
    return missing


def fill(stored: Mapping[Any, Any], given: Mapping[Any, Any]) -> dict[Any, Any]:
    """`given` laid over `stored`. A nested dict that lacks a secret keeps its other entries."""
    filled = {**stored, **given}
    for name, value in given.items():
        if (
            isinstance(value, Mapping)
            and isinstance(stored.get(name), Mapping)
            and find_missing(stored[name])
        ):
            filled[name] = fill(stored[name], value)
    return filled


def _has_placeholder(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_placeholder, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and PLACEHOLDER in value


def _announces_secret(parts: Sequence[Any], place: int) -> bool:
    name = parts[place - 1] if place else None
    is_name = isinstance(name, str) and (name.startswith("--") or len(parts) == 2)
    return is_name and is_secret(name, parts[place])


def _redact_assignment(match: re.Match[str]) -> str:
    return f"{match[1]}={PLACEHOLDER}" if is_secret(match[1], match[2]) else match[0]


def _redact_setting(name: str, value: Any) -> Any:
    return PLACEHOLDER if any(is_secret(part, value) for part in name.split(".")) else redact(value)


def _redact_word(flag: str, text: str) -> str:
    if not may_hold_secrets(f"{flag} {text}"):
        return text
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        value = text
    (clean,) = redact_env_kwargs({flag: value}).values()
    if clean == value:
        return text
    return (
        clean
        if isinstance(clean, str)
        else yaml.safe_dump(clean, default_flow_style=True, width=2**20).strip()
    )
