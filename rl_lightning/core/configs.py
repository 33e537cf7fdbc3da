"""YAML as people write it: `1e6` is a number, `010` is ten, `1:30` is text, and no key may come twice."""

import os
import re
from collections.abc import Hashable
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

MOST_BYTES = 1_000_000
_MOST_VALUES = 1_000_000  # No file of MOST_BYTES has as many without aliases.
_DIGITS = r"[0-9](?:_?[0-9])*"
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]{{1,3}})?\Z")
_YAML = "tag:yaml.org,2002:"


def as_number(text: str) -> int | float | None:
    """None if it is no number. `1e6` and `2.5e4` are whole numbers, and `1.0` stays a float."""
    if not _NUMBER.match(text):
        return None
    exact = Decimal(text)
    if not set(text) & set(".eE"):
        return int(exact)
    is_whole = "e" in text.lower() and abs(exact) < 2**53 and exact == int(exact)
    return int(exact) if is_whole else float(exact)


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if _NUMBER.match(value):
            return "!number"
        is_relic = tag in (f"{_YAML}timestamp", f"{_YAML}value") or ":" in value  # 1:30 would be 90.
        return f"{_YAML}str" if is_relic else tag


def _construct_tuple(loader: Any, node: Any) -> list[Any]:
    return loader.construct_sequence(node, deep=True)


_Loader.add_constructor("!number", lambda loader, node: as_number(node.value))
_Loader.add_constructor(f"{_YAML}python/tuple", _construct_tuple)  # Lightning's loggers write it.


class _Dumper(yaml.SafeDumper):
    """Quotes whatever text this reader, or any other, would take for a number."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        is_plain_text = kind is yaml.ScalarNode and implicit[0] and tag == f"{_YAML}str"
        return "!number" if is_plain_text and _NUMBER.match(value) else tag

    def ignore_aliases(self, data: Any) -> bool:
        return True


def dump(value: Any, *, on_one_line: bool = False) -> str:
    style: dict[str, Any] = {"default_flow_style": True, "width": 2**30} if on_one_line else {}
    text = yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, **style)
    return text.removesuffix("...\n").strip() if on_one_line else text


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a file, which may be a pipe."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except (FileNotFoundError, IsADirectoryError):
        raise FileNotFoundError(f"There is no file {path}.") from None
    settings = parse(content, str(path))
    if not isinstance(settings, dict | None):
        raise ValueError(f"{path} must hold `key: value` lines, with a space after each colon.")
    return settings or {}


def parse(content: bytes | str, source: str) -> Any:
    if len(content) > MOST_BYTES:
        raise ValueError(f"{source} is over 1 MB, which no settings need. Is it the right file?")
    try:
        loader = _Loader(content)
        if (root := loader.get_single_node()) is None:
            return None
        _count_values(root, source, {})
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = f", line {mark.line + 1}" if mark else ""
        hint = " Indent with spaces." if "'\\t'" in str(error.problem) else ""
        hint += " It has non-breaking spaces: retype them." * ("\xa0" in (getattr(mark, "buffer", "") or ""))
        said = ", ".join(filter(None, [error.context, error.problem]))
        raise ValueError(f"{source}{where} is not valid YAML: {said}.{hint}") from None
    except yaml.YAMLError:
        raise ValueError(f"{source} is not text. Save it as UTF-8.") from None
    except RecursionError:
        raise ValueError(f"{source} is nested too deeply, or has an alias inside its own anchor.") from None


def parse_word(text: str, source: str) -> Any:
    """A flag's value: a number, a truth value, null, a list or a mapping. Anything else stays as it is."""
    is_structure = text[:1] + text[-1:] in ("{}", "[]")
    is_yaml = is_structure or text.lower() in ("true", "false", "null") or as_number(text) is not None
    return parse(text, source) if is_yaml else text


def _count_values(node: yaml.Node, source: str, counts: dict[int, int]) -> int:
    """How many there are with aliases written out, which is found without writing them out."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if id(node) not in counts:
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_duplicates([key for key, _ in node.value], source)
            children = [child for pair in node.value for child in pair]
        counts[id(node)] = 1 + sum(_count_values(child, source, counts) for child in children)
        if counts[id(node)] > _MOST_VALUES:
            raise ValueError(f"The aliases in {source} expand to over {_MOST_VALUES:,} values. Use fewer.")
    return counts[id(node)]


def _refuse_duplicates(keys: list[yaml.Node], source: str) -> None:
    lines: dict[Hashable, int] = {}
    for key in keys:
        if isinstance(key, yaml.ScalarNode):
            name, line = (key.tag, key.value), key.start_mark.line + 1
            if name in lines:
                raise ValueError(
                    f"{source} has the key {key.value!r} twice, on lines {lines[name]} and {line}. Keep one."
                )
            lines[name] = line


def read_with_parts(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A run's config, in which a section may be the name of a file beside it, as in `model: ppo.yaml`."""
    return {
        name: read(Path(path).parent / part)
        if name in ("model", "data", "trainer") and isinstance(part, str) and part.endswith((".yaml", ".yml"))
        else part
        for name, part in read(path).items()
    }


def flatten(settings: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """With dotted keys, as on the command line: `model` is the class, and `model.gamma` an argument."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = prefix if key in ("class_path", "init_args") and prefix else f"{prefix}.{key}".lstrip(".")
        flat |= flatten(value, name) if isinstance(value, dict) and value else {name: value}
    return flat
