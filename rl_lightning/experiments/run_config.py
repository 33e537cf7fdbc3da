"""A run's `config.yaml`: its format version, and what one of an earlier format means today.

Version 1 has no `version`. It holds settings that its module took and ignored, lacks those that have been
added since, and may name a class by the file that it was in then.
"""

import pkgutil
import re
from typing import Any

import rl_lightning
from rl_lightning.core import checks, configs

FORMAT_VERSION = 2
SECTIONS = ("trainer", "model", "data", "evaluation", "snapshot")
_OF_EVERY_FIRST_MODULE = {
    *("learning_rate", "max_grad_norm", "hidden_sizes", "normalize_observations", "normalize_rewards"),
    *("optimizer", "optimizer_kwargs", "encoder", "addons", "compiled"),
}
# What version 1 did before there was a setting for it, where None does not say so. A module whose losses
# have been corrected since has settings that are not here, so its old runs are told from its new ones.
_ADDED = {"model.log_std_init": 0.0, "model.policy_delay": 1, "model.clip_returns": False}
_ADDED |= {"model.shift_probability": 1.0, "model.target_network": False, "model.tau": 0.01}
_DEEP_PATH = re.compile(r"rl_lightning\.([\w.]+)[.:](\w+)")


def dump(config: dict[str, Any]) -> str:
    return configs.dump({"version": FORMAT_VERSION, **config})


def version_of(config: dict[str, Any], source: object) -> int:
    version = checks.count(f"The version in {source}", config.get("version", 1))
    if version > FORMAT_VERSION:
        raise ValueError(f"{source} has format version {version}. Upgrade rl_lightning.")
    return version


def settings_in(config: dict[str, Any], source: object) -> dict[str, Any]:
    """Without the version, and with our classes by their present paths. This imports nothing."""
    version_of(config, source)
    return _with_present_paths({name: part for name, part in config.items() if name != "version"}, "")


def upgraded(config: dict[str, Any], source: object) -> dict[str, Any]:
    """The settings of a config that the user has named. One written by hand keeps any that are wrong."""
    settings = settings_in(config, source)
    return for_its_module(settings) if _is_whole(config) and version_of(config, source) == 1 else settings


def for_its_module(config: dict[str, Any]) -> dict[str, Any]:
    """A stored config as its module takes it now. This imports the module's class, so it must be trusted."""
    if not (arguments := _model_arguments(config)):
        return config
    from rl_lightning.core.recipes import parameters_of  # It loads PyTorch, which plots do without.

    path = str(config["model"].get("class_path", "PPOModule"))
    try:
        owner = pkgutil.resolve_name(path if "." in path else f"rl_lightning.{path}")
    except (ImportError, AttributeError, ValueError):
        return config  # The parser says what is wrong with the name.
    taken = parameters_of(owner).keys()  # A user's own constructor may have an argument of an omitted name.
    ignored = set(getattr(owner, "omitted_settings", ())) - taken
    kept = {name: value for name, value in arguments.items() if name not in ignored}
    if "reads_reward" in taken and _is_whole(config) and _has_lstm(configs.flatten(config)):
        kept.setdefault("reads_reward", True)
    if _is_whole(config) and "privileged_observations" not in arguments:  # No later version lacks that.
        kept = _with_first_networks(owner, kept)
    return {**config, "model": {**config["model"], "init_args": kept}}


def _our_class(addon: dict[str, Any]) -> Any:
    """None for any other, since a sweep vouches only for the class of a stored config's module."""
    name = str(addon.get("class_path")).removeprefix("rl_lightning.")
    return getattr(rl_lightning, name) if name in rl_lightning.__all__ else None


def _with_first_networks(owner: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a module or an addon of version 1, with those that keep its networks as they were."""
    from rl_lightning.core.declarations import settings_before
    from rl_lightning.core.files import names_a_checkpoint
    from rl_lightning.core.recipes import parameters_of

    earlier = settings_before(owner, 1) if isinstance(owner, type) else {}
    arguments = {name: earlier[name] for name in earlier if name in parameters_of(owner)} | arguments
    if names_a_checkpoint(saved := arguments.get("encoder")):
        arguments["encoder"] = {"whole": True, **(saved if isinstance(saved, dict) else {"path": saved})}
    if isinstance(addons := arguments.get("addons"), list):
        arguments["addons"] = [
            each | {"init_args": _with_first_networks(_our_class(each), each.get("init_args") or {})}
            if isinstance(each, dict)
            else each
            for each in addons
        ]
    return arguments


def in_terms_of(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """The dotted settings of a version 1 run, given those of a later run of its module. It needs no class."""
    taken = {tuple(key.split(".")[:2]) for key in new}
    kept = {
        key: value
        for key, value in old.items()
        if not key.startswith("model.") or tuple(key.split(".")[:2]) in taken
    }
    added = _ADDED | {"model.reads_reward": _has_lstm(old) or None}
    return {key: added.get(key) for key in new if key.count(".") == 1} | kept


def _is_whole(config: dict[str, Any]) -> bool:
    """Whether it holds every argument, as a run or `--print_config` writes it."""
    given = _model_arguments(config).keys()
    return given >= _OF_EVERY_FIRST_MODULE or ("normalize_rewards" in given and "weights_only" in config)


def _has_lstm(dotted: dict[str, Any]) -> bool:
    """In version 1 each read the last reward, which PPO and its relatives now do only if asked."""
    addons = [each for each in dotted.get("model.addons") or () if isinstance(each, dict)]
    of_addons = (configs.flatten(each, "addon").get("addon.recurrent") for each in addons)
    return bool(dotted.get("model.recurrent")) or any(of_addons)


def _model_arguments(config: dict[str, Any]) -> dict[str, Any]:
    model = config.get("model")
    arguments = model.get("init_args") if isinstance(model, dict) else None
    return arguments if isinstance(arguments, dict) else {}


def _with_present_paths(value: Any, key: object) -> Any:
    if isinstance(value, dict) and key != "env_kwargs":
        return {name: _with_present_paths(part, name) for name, part in value.items()}
    if isinstance(value, list):
        return [_with_present_paths(part, key) for part in value]
    if key in ("class_path", "encoder") and (found := _DEEP_PATH.fullmatch(str(value))):
        home, name = found.groups()
        if name in rl_lightning.__all__:
            return f"rl_lightning.{name}"
        if home == "networks.encoders":
            return f"rl_lightning.nn.encoders.{name}"
    return value
