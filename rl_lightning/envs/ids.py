"""From an id to an env: finding the package that has it, and applying its suite's preprocessing."""

import importlib
import re
import sys
from typing import Any

import gymnasium
from gymnasium.wrappers import OrderEnforcing, TimeLimit

from rl_lightning.core import checks
from rl_lightning.core.extras import install_command
from rl_lightning.envs.suites.atari import Atari, is_atari
from rl_lightning.envs.suites.dm_control import choose_renderer, make_dm_control

# Namespaces that another package provides: the modules to import, and the extra that installs them.
_PROVIDERS = {
    "ALE": (["ale_py"], "atari"),
    "MinAtar": (["minatar.gym"], "minatar"),
    "dm_control": (["dm_control", "shimmy"], "dmc"),
    "envpool": (["envpool"], "envpool"),
}
_OLD_ATARI_ID = re.compile(r"\w+NoFrameskip-v\d")
_GYMNASIUMS_EXTRAS = {"gymnasium.envs.box2d": "box2d", "gymnasium.envs.mujoco": "mujoco"}


def is_provided(name: str) -> bool:
    """Whether any process can make the env from its id alone."""
    return _namespace(name) in _PROVIDERS


def makes_many(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether the id is that of a vector env of any width."""
    _load_provider(name)
    entry = gymnasium.registry.get(name)
    if entry is None:
        return _namespace(name) == "envpool"
    return entry.entry_point is None or (is_atari(entry) and kwargs.get("obs_type") != "ram")


def make_from_id(name: str, kwargs: dict[str, Any], wanted: int) -> Any:
    if makes_many(name, kwargs):
        kwargs = {"num_envs": wanted, **kwargs}
        if name not in gymnasium.registry:
            return _make_pool(name.partition("/")[2], kwargs)
        entry = gymnasium.registry[name]
        return Atari(entry, **kwargs) if is_atari(entry) else gymnasium.make_vec(name, **kwargs)
    legacy = sys.modules.get("gym")
    if name not in gymnasium.registry and legacy and name in getattr(legacy.envs, "registry", ()):
        return legacy.make(name, disable_env_checker=True, **kwargs)  # Its checker fails under NumPy 2.
    try:
        if _namespace(name) == "dm_control":
            return make_dm_control(name, **kwargs)
        # Observations are checked at every step here, which makes the first-step checker's warnings noise.
        env = gymnasium.make(name, **{"disable_env_checker": True, **kwargs})
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        hint = checks.suggestion(name, gymnasium.registry) or " Import the package that registers it first."
        raise ValueError(f"There is no env {name!r}.{hint}") from error
    except gymnasium.error.DependencyNotInstalled as error:
        point = str(getattr(gymnasium.registry.get(name), "entry_point", ""))
        extras = [extra for package, extra in _GYMNASIUMS_EXTRAS.items() if point.startswith(package)]
        raise _missing(name, install_command(extras[0]) if extras else str(error)) from error
    if type(env) is TimeLimit and type(env.env) is OrderEnforcing:
        env.env = env.env.env  # We always reset first, and the check costs two calls a step.
    return env


def _namespace(name: str) -> str:
    return "ALE" if _OLD_ATARI_ID.fullmatch(name) else name.rpartition("/")[0]


def _load_provider(name: str) -> None:
    namespace = _namespace(name)
    if namespace not in _PROVIDERS or name in gymnasium.registry:
        return
    modules, extra = _PROVIDERS[namespace]
    if namespace == "dm_control":
        choose_renderer()
    try:
        *_, module = map(importlib.import_module, modules)
    except ImportError as error:
        raise _missing(name, install_command(extra)) from error
    if namespace == "MinAtar" and not any(
        entry.namespace == namespace for entry in gymnasium.registry.values()
    ):
        module.register_envs()


def _make_pool(task: str, kwargs: dict[str, Any]) -> Any:
    envpool = importlib.import_module("envpool")
    if task not in (tasks := envpool.list_all_envs()):
        raise ValueError(f"envpool has no env {task!r}.{checks.suggestion(task, tasks)}")
    return envpool.make(task, env_type="gymnasium", **kwargs)


def _missing(name: str, mend: str) -> ImportError:
    return ImportError(f"{name} needs a package that is missing: {mend}")
