"""The tuned settings that ship with the package. A preset's first line says what it is for."""

from pathlib import Path

from rl_lightning.core import checks

_FOLDER = Path(__file__).parent


def paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}


def listing() -> str:
    width = max(map(len, paths())) + 2
    summaries = {
        name: path.read_text().partition("\n")[0].removeprefix("# ") for name, path in paths().items()
    }
    return "\n".join(f"{name:<{width}}{summary}" for name, summary in summaries.items())


def find(name: str) -> Path:
    return paths()[checks.choice("The preset", name, list(paths()))]
