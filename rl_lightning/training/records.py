"""The record by which a checkpoint says which module it holds, and how far that has come."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

import rl_lightning
from rl_lightning.core import recipes
from rl_lightning.core.contracts import RunPlan
from rl_lightning.core.declarations import Setting
from rl_lightning.core.seeding import seeded_globals
from rl_lightning.core.specs import Spec
from rl_lightning.training import earlier_networks, migrations, warm_start
from rl_lightning.training.addon import Addon
from rl_lightning.training.algorithm import Algorithm
from rl_lightning.training.lightning.checkpoints import CheckpointSource, read_checkpoint
from rl_lightning.training.saved_encoder import SavedEncoder

RECORD_KEY = "_extra_state"  # Where `state_dict` puts what `get_extra_state` returns.

_FLAG = " (play and export take --import MODULE)"


def record_of(module: Algorithm) -> dict[str, Any]:
    histories = [part.setting_history.record() for part in (module, *module.addons)]
    return {
        "version": migrations.FORMAT_VERSION,
        "class": recipes.import_path(type(module)),
        "arguments": recipes.describe(module.init_arguments),
        **recipes.describe_assigned(module),
        **({"histories": histories} if any(histories) else {}),
        **earlier_networks.in_force(module),
        **({"inherited": recipes.describe(module.inherited_settings)} if module.inherited_settings else {}),
        "must_match": _settings_that_must_match(module),
        "spec": module.spec and module.spec.to_plain(),
        "task": module.task,
        "evaluation_seed": module.evaluation_seed,
        "env_steps": module.env_steps,
        "updates": module.updates,
        "saw_masks": module.saw_masks,
    }


def restore(module: Algorithm, record: Mapping[str, Any], plan: RunPlan | None) -> None:
    """Builds the networks, since neither `load` nor the parent of spawned ranks has seen an env.

    Args:
        plan: of the run that the module is in, if any.
    """
    migrations.check_version(record)
    if record["spec"] is not None:
        built_for = module.spec
        if not module.active_updates and inherit_again(module, record):
            module.spec = None
            for addon in module.addons:
                addon.is_attached = False
        _require_matching_settings(module, record)
        spec = Spec.from_plain(record["spec"])
        if built_for is not None and not built_for.fits(spec):
            raise ValueError(f"The checkpoint was trained with {spec.contrast(built_for)}")
        if not module.active_updates:
            earlier_networks.adopt(module, record)
        with seeded_globals(0):  # The weights are about to be replaced: leave the user's stream be.
            module.build(built_for or spec)
        _require_same_privileged(module.built_spec(), spec)
    if module.active_updates:  # A callback that puts back earlier weights does not turn back the clock.
        return
    module.env_steps, module.updates = record["env_steps"], record["updates"]
    module.saw_masks = record["saw_masks"]
    if plan is None:
        module.task = record["task"]
    if plan is None or not plan.seed_is_chosen:
        module.evaluation_seed = record["evaluation_seed"]


def inherit_again(module: Algorithm, record: Mapping[str, Any]) -> bool:
    """What the checkpoint's run took on from its `init_from`, which may be gone by now."""
    declared = module.declared_settings
    stored = {
        name: value
        for name, value in record.get("inherited", {}).items()
        if name in declared and not module.is_given(name)
    }
    return bool(stored) and warm_start.inherit(module, find_arguments(stored, {}, declared))


def _settings_that_must_match(module: Algorithm) -> dict[str, Any]:
    """Those that have another value than None, which is what they had before they were settings."""
    names = (name for name, each in module.declared_settings.items() if each.must_match)
    return {name: recipes.describe(value) for name in names if (value := vars(module).get(name)) is not None}


def _require_matching_settings(module: Algorithm, record: Mapping[str, Any]) -> None:
    own, stored = _settings_that_must_match(module), record.get("must_match", {})
    for name in own.keys() | stored.keys():
        if own.get(name) != stored.get(name) and not (name in own and recipes.is_missing(stored.get(name))):
            raise ValueError(
                f"The checkpoint was trained with {name}={stored.get(name)!r}, and its weights mean nothing "
                f"with {own.get(name)!r}. Pass the {name} that it was trained with."
            )


def _require_same_privileged(built: Spec, stored: Spec) -> None:
    own, trained = ([str(key) for key in spec.privileged] for spec in (built, stored))
    if own != trained:
        raise ValueError(
            f"The checkpoint was trained with the privileged observations {trained}, but this module has "
            f"{own}. Pass privileged_observations={trained}."
        )


def resume_settings(module: Algorithm, record: Mapping[str, Any]) -> None:
    """Ahead of the weights, since an assignment may restart one, such as SAC's temperature."""
    migrations.check_version(record)
    for part, history in zip((module, *module.addons), record.get("histories", ()), strict=False):
        part.resume_settings(history)


def load(
    path: CheckpointSource,
    overrides: Mapping[str, Any],
    base: type[Algorithm],
    module_class: type[Algorithm] | None = None,
    map_location: Any = None,
) -> Any:
    """With no `module_class`, the record names one, which must derive from `base`."""
    is_rule = callable(map_location) or isinstance(map_location, Mapping)  # Else it is a device.
    checkpoint = read_checkpoint(path, map_location if is_rule else "cpu")
    record = find_record(checkpoint, path)
    module_class = module_class or find_class(record, base)
    # A user's own constructor may have an argument of such a name.
    unused = module_class.omitted_settings - recipes.parameters_of(module_class).keys()
    record, declared = migrations.without_settings(record, unused), module_class.declared_settings
    assigned = record.get("assigned", {})
    for_assigning = {name: value for name, value in overrides.items() if name in assigned}
    for_constructing = {name: value for name, value in overrides.items() if name not in assigned}
    module = module_class(**find_arguments(record["arguments"], for_constructing, declared))
    module.assign_settings(find_arguments(assigned, for_assigning, declared))
    module.setting_history.take_over(record.get("histories", [{}])[0])
    for name, value in overrides.items():  # So that they prevail over the checkpoint, also on resuming.
        module.setting_history.add(name, value)
    module.on_load_checkpoint(checkpoint)
    state_dict = checkpoint["state_dict"]
    state_dict[RECORD_KEY] = earlier_networks.without(state_dict[RECORD_KEY], overrides)
    module.load_state_dict(state_dict)
    if is_rule:  # As in Lightning, the module goes where its first tensor went.
        tensors = filter(torch.is_tensor, state_dict.values())
        map_location = next((each.device for each in tensors), None)
    return module if map_location is None else module.to(map_location)


def find_record(checkpoint: Any, path: CheckpointSource) -> dict[str, Any]:
    record = checkpoint.get("state_dict", {}).get(RECORD_KEY) if isinstance(checkpoint, dict) else None
    if not (isinstance(record, dict) and "version" in record):
        raise ValueError(f"{path} is not a checkpoint of an rl_lightning module.")
    migrations.check_version(record)
    return record | {"arguments": migrations.with_present_paths(record["arguments"])}


def class_name(record: Mapping[str, Any]) -> str:
    return record["class"].rpartition(":")[2]


def public_class(record: Mapping[str, Any]) -> type | None:
    """One of our own modules, found by its public name, which outlives any move of its file."""
    name = class_name(record)
    is_ours = record["class"].startswith("rl_lightning.") and name in rl_lightning.__all__
    return getattr(rl_lightning, name) if is_ours and name.endswith("Module") else None


def find_class(record: Mapping[str, Any], base: type[Algorithm]) -> type[Algorithm]:
    """The module's class: one of ours, or one that the user has imported."""
    path, name, found = record["class"], class_name(record), public_class(record)
    if found is None:
        try:
            found = recipes.find_imported(path)
        except recipes.UnresolvedError as error:
            raise ValueError(
                f"The checkpoint holds a {name}, but {error}. Import it first{_FLAG}, or call "
                f"{name}.load_from_checkpoint(path)."
            ) from None
    if not (inspect.isclass(found) and issubclass(found, base)):
        raise ValueError(f"The checkpoint names {path}, which is not an rl_lightning module.")
    return found


def find_arguments(
    described: Mapping[str, Any], overrides: Mapping[str, Any], declared: Mapping[str, Setting]
) -> dict[str, Any]:
    arguments = dict(overrides)
    for name, stored in described.items():
        if name not in overrides:
            setting = declared.get(name, Setting(None))
            try:
                arguments[name] = _resolve(stored, setting)
            except recipes.UnresolvedError as error:
                mend = f"Import it first{_FLAG}, or pass" if "not been imported" in str(error) else "Pass"
                message = f"The checkpoint's {name} cannot be restored: {error}. {mend} {name}=... to `load`."
                if not (setting.for_training or setting.scheduled):
                    raise ValueError(message) from None
                arguments[name] = Unavailable(message)
    return arguments


def _resolve(stored: Any, setting: Setting) -> Any:
    value = recipes.resolve(stored, (Addon, SavedEncoder))
    # A constructor imports what a string or a class_path names. We never write those, so this file is forged.
    if setting.names_code and isinstance(value, str | Mapping):
        raise recipes.UnresolvedError("it asks for an import")
    return value


class Unavailable:
    """Stands in for a function that a checkpoint could not hold, and says so if it is ever needed."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(self._message)


def describe_misfit(record: Mapping[str, Any], arguments: Mapping[str, Any]) -> str:
    differences = [
        f"{name}={stored!r}"
        for name, stored in record["arguments"].items()
        if name in arguments and repr(recipes.describe(arguments[name])) != repr(stored)
    ]
    made_with = f" It was made with {', '.join(differences)}." if differences else ""
    return f"The checkpoint's {class_name(record)} has other networks than this module.{made_with}"


def require_shared_weights_alike(module: Algorithm, state_dict: Mapping[str, Any]) -> None:
    """Of two that the checkpoint holds for one, torch would keep the last."""
    first_names: dict[torch.Tensor, str] = {}
    for name, weight in module.named_parameters(remove_duplicate=False):
        one, other = state_dict.get(first_names.setdefault(weight, name)), state_dict.get(name)
        if one is not other and one is not None and other is not None and not torch.equal(one, other):
            raise RuntimeError(
                f"It holds {first_names[weight]} and {name} apart, and this module shares them."
            )
