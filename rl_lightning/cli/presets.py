"""The tuned settings that ship with the package. A preset's first line says what it is for."""

from collections.abc import Sequence
from pathlib import Path

from rl_lightning.core import checks

_FOLDER = Path(__file__).parents[1] / "presets"


def paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}


def listing() -> str:
    width = max(map(len, paths())) + 2
    summaries = {
        name: path.read_text().partition("\n")[0].removeprefix("# ") for name, path in paths().items()
    }
    return "\n".join(f"{name:<{width}}{summary}" for name, summary in summaries.items())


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
    """Turn `--preset NAME` into a leading `--config`, so that every other argument overrides it."""
    names, others = take_option(arguments, "--preset")
    if len(names) > 1:
        raise ValueError(f"Give one --preset, not {' and '.join(names)}.")
    return [
        *(f"--config={paths()[checks.choice('--preset', name, list(paths()))]}" for name in names),
        *others,
    ]
