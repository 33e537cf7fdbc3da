"""Packages that only some features need."""

import importlib
from typing import Any


def install_command(extra: str) -> str:
    return f'pip install "rl-lightning[{extra}]"'


def require(package: str, extra: str, feature: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"{feature} needs {package}: {install_command(extra)}") from error
