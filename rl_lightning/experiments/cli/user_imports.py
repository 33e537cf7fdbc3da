"""`--import`: the modules and scripts that a user names."""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType


def import_named(names: Sequence[str]) -> list[ModuleType]:
    modules = []
    for name in names:
        try:
            modules.append(_import_file(name) if name.endswith(".py") else _import_module(name))
        except ModuleNotFoundError as error:
            raise ImportError(f"--import {name} failed: {error}.") from None
        _adopt_registrations(modules[-1])
    return modules


def _import_module(name: str) -> ModuleType:
    spec = None if name in sys.modules else importlib.util.find_spec(name)
    if spec is not None and (spec.origin or "").endswith(".py"):
        _refuse_training(Path(spec.origin or ""))
    return importlib.import_module(name)


def _import_file(name: str) -> ModuleType:
    """That very file, even if another module has its name, as with test.py."""
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        raise FileNotFoundError(f"--import {name} failed: there is no such file.")
    if getattr(namesake := sys.modules.get(path.stem), "__file__", None) == str(path):
        return sys.modules[path.stem]
    _refuse_training(path)
    sys.path.append(str(path.parent))  # For its own imports.
    spec = importlib.util.spec_from_file_location(f"{path.stem}_script" if namesake else path.stem, path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _adopt_registrations(module: ModuleType) -> None:
    """A script may register an env as `__main__:MyEnv`, which is no longer its name."""
    for entry in getattr(sys.modules.get("gymnasium"), "registry", {}).values():
        owner, _, name = str(entry.entry_point).partition(":")
        if owner == "__main__" and hasattr(module, name):
            entry.entry_point = f"{module.__name__}:{name}"


def _refuse_training(path: Path) -> None:
    """Importing such a script would train again, and perhaps overwrite the very checkpoint."""
    try:
        tree = ast.parse(source := path.read_bytes())
    except SyntaxError:
        return  # Importing it says where.
    if b"Trainer" not in source and b"trainer" not in source:  # Other things have a `fit` too.
        return
    functions = [each for each in tree.body if isinstance(each, ast.FunctionDef)]
    training = {"fit"}
    for _ in functions:
        training |= {each.name for each in functions if any(_calls(each.body, training))}
    if line := next(_calls(tree.body, training), None):
        raise ValueError(
            f"Importing {path} would train again, in line {line}. Put the lines that train under "
            '`if __name__ == "__main__":` and leave the classes above it, or copy the classes into a file '
            "of their own and --import that."
        )


def _calls(nodes: Sequence[ast.AST], names: set[str]) -> Iterator[int]:
    """The lines that call one of these when the code is imported."""
    for node in nodes:
        is_guard = isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
        if is_guard or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            continue
        if isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) in names:
            yield node.lineno
        yield from _calls(list(ast.iter_child_nodes(node)), names)
