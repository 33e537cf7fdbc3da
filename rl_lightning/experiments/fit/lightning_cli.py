"""`fit`, `validate` and `test`, as a `LightningCLI`."""

import argparse
import contextlib
import functools
import importlib
import json
import os
import secrets
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import yaml
from jsonargparse import ArgumentParser, Namespace

import rl_lightning
from rl_lightning.callbacks import Evaluation, Snapshot
from rl_lightning.core import recipes, redaction
from rl_lightning.core.files import holding
from rl_lightning.core.log import logger
from rl_lightning.experiments.fit import affinity_flags, resuming
from rl_lightning.experiments.fit.arguments import as_config, choose_data, take_option
from rl_lightning.experiments.fit.parser_errors import explain
from rl_lightning.experiments.run_folders.loggers import FolderTensorBoard, ProgressCSV
from rl_lightning.experiments.run_folders.provenance import (
    RunIdentity,
    RunRecord,
    claim_folder,
    digest,
    discard_if_unused,
)
from rl_lightning.experiments.run_folders.status import RunStatus
from rl_lightning.training import migrations, records
from rl_lightning.training.lightning.checkpoints import read_checkpoint
from rl_lightning.training.lightning_package import pl
from rl_lightning.training.module import RLModule

if TYPE_CHECKING:
    from pytorch_lightning.cli import LightningCLI
else:
    LightningCLI = importlib.import_module(f"{pl.__name__}.cli").LightningCLI

_UNDER_WAY = (
    "The run in {} is still under way. Stop it first, or for another run change --seed_everything or "
    "--trainer.default_root_dir."
)


def _take_resume(arguments: list[str]) -> tuple[bool, list[str]]:
    words, others = take_option([each + "=true" * (each == "--resume") for each in arguments], "--resume")
    word = words[-1] if words else "false"
    if word.lower() not in ("true", "false"):
        raise ValueError(
            f"--resume takes true, false or nothing, not {word!r}. For a run's folder, type --resume "
            "--run_dir DIR. For a checkpoint, type --ckpt_path FILE."
        )
    return word.lower() == "true", others


def check_names(every: Iterable[tuple[str, dict[str, Any]]]) -> None:
    """Refuse the first config, of these labelled ones, that `fit` would not parse."""
    by_data: dict[str, list[tuple[str, str]]] = {}
    for label, config in every:
        by_data.setdefault(choose_data([argument := as_config(config)])[0], []).append((label, argument))

    class Checking(CLI):
        def parse_arguments(self, parser: ArgumentParser, args: Any) -> None:
            for label, argument in by_data[data_name]:
                try:
                    _parse(parser, [*args, argument])
                except ValueError as error:
                    raise ValueError(f"{label}{error}") from None
            raise StopIteration  # Lightning would go on to train.

    for data_name in by_data:
        with contextlib.suppress(StopIteration):
            Checking("fit", [f"--data={data_name}"])


def _parse(parser: ArgumentParser, arguments: list[str]) -> Namespace:
    try:
        return parser.parse_args(arguments)
    except argparse.ArgumentError as error:
        raise ValueError(explain(str(error), parser, arguments)) from None


def _read_record(path: str) -> dict[str, Any]:
    return records.find_record(read_checkpoint(path), path)


def _starting_model(record: dict[str, Any] | None) -> str:
    """A checkpoint's module, or else PPO, as the first argument, which any of the user's override."""
    owner: type[RLModule] | None = None if record is None else records.public_class(record)
    if record is None or owner is None:
        # Not a default of the parser, which would pass PPO's default settings on to any other module.
        return "--model=rl_lightning.PPOModule"
    name = records.class_name(record)
    stored = migrations.without_settings(record, owner.omitted_settings)["arguments"]
    settings = {key: value for key, value in stored.items() if _is_setting(owner, key, value)}
    with contextlib.suppress(recipes.UnresolvedError, KeyError, AttributeError):
        optimizer = recipes.resolve(record["arguments"]["optimizer"])
        if optimizer.__module__.startswith("torch.optim"):
            settings["optimizer"] = optimizer.__name__
    return f"--model={json.dumps({'class_path': f'rl_lightning.{name}', 'init_args': settings})}"


def _is_setting(owner: type[RLModule], name: str, value: Any) -> bool:
    """Plain data that names no code, whatever the parser makes of it."""
    if not recipes.is_plain(value):
        return False
    if name == "addons" or (name in owner.declared_settings and owner.declared_settings[name].names_code):
        return not value
    return "class_path" not in json.dumps(value)


class CLI(LightningCLI):
    """Making one runs the command."""

    def __init__(self, command: str, arguments: list[str]) -> None:
        paths, others = take_option(arguments, "--ckpt_path")
        folders, others = take_option(others, "--run_dir")
        self._resumes, others = _take_resume(others)
        if (self._resumes or folders) and command != "fit":
            raise ValueError(f"--resume and --run_dir are for fit. {command} takes a --ckpt_path.")
        if "" in folders:
            raise ValueError("--run_dir needs a folder.")
        self._folder = Path(folders[-1]).expanduser() if folders else None  # None is a new `version_N`.
        self._record = _read_record(paths[-1]) if paths and paths[-1] != "null" else None
        self._leading = [command, _starting_model(self._record)]
        for name in rl_lightning.__all__:
            if name[0].isupper():
                getattr(rl_lightning, name)  # `--model NAME` finds only classes that have been imported.
        # The path goes last, or the `ckpt_path: null` of a run's config would undo it.
        data_name, self._given = choose_data([*others, *(f"--ckpt_path={path}" for path in paths)])
        self._earlier: resuming.EarlierRun | None = None
        self._goes_back = False
        with contextlib.ExitStack() as self._cleanup:
            super().__init__(
                RLModule,
                getattr(rl_lightning, data_name),
                subclass_mode_model=True,
                args=[*self._leading, *self._given],
                save_config_callback=None,
                # Lightning would give every unseeded run the seed 0.
                seed_everything_default=int(os.environ.get("PL_GLOBAL_SEED", secrets.randbits(31))),
                trainer_defaults={"max_epochs": -1, "default_root_dir": "runs"},
                parser_kwargs={"prog": "rl-lightning"},
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: skipped for name, skipped in LightningCLI.subcommands().items() if name != "predict"}

    def init_parser(self, **kwargs: Any) -> Any:
        return super().init_parser(**kwargs, exit_on_error=False)

    def add_arguments_to_parser(self, parser: ArgumentParser) -> None:
        parser.add_class_arguments(Evaluation, "evaluation")
        parser.add_class_arguments(Snapshot, "snapshot")
        parser.epilog = (
            "--preset NAME starts from tuned settings. `rl-lightning presets` lists them. fit --resume goes "
            "on with the newest run that has the settings given, or else starts one. fit --run_dir DIR "
            "writes the run into that very folder. With --data.path, it trains on stored data: see "
            "--data OfflineDataModule --help."
        )

    def parse_arguments(self, parser: ArgumentParser, args: Any) -> None:
        if self._resumes:
            args = [*self._leading, *self._find_earlier_run(parser), *self._given]
        self.config = _parse(parser, args)  # Without the warning that `sys.argv` holds arguments too.

    def _parse_ckpt_path(self) -> None:
        """Lightning would import the class that a checkpoint's hyperparameters name."""

    def _find_earlier_run(self, parser: ArgumentParser) -> list[str]:
        """Returns its settings as an argument."""

        def resolve(arguments: list[str]) -> dict[str, Any]:
            return self._dump_settings("fit", _parse(parser, [*self._leading, *arguments]))

        names_model = any(each.partition("=")[0] in ("--model", "--config") for each in self._given)
        search = resuming.Search(self._given, resolve, names_model or self._record is not None)
        self._earlier = (
            search.at(self._folder) if self._folder else search.under(_root(search.asked["trainer"]))
        )
        if self._earlier is None:
            if search.near_miss and _is_first_rank():
                logger.warning(
                    f"{search.near_miss}, so this is a new run. --ckpt_path starts one from a snapshot."
                )
            return []
        self._goes_back = search.goes_back_in(self._earlier)
        return [search.settings_of(self._earlier)]

    def before_instantiate_classes(self) -> None:
        config = self.config[self.subcommand]
        if self.subcommand != "fit" and not config.ckpt_path:
            raise ValueError(
                f"{self.subcommand} needs --ckpt_path, such as runs/version_0/snapshots/last.ckpt."
            )
        if self.subcommand == "fit" and "affinity" in config.data:
            affinity_flags.follow_code(config)
        # A config file may have named the checkpoint.
        if self._record is None and config.ckpt_path and Path(config.ckpt_path).is_file():
            self._record = _read_record(config.ckpt_path)

    def after_instantiate_classes(self) -> None:
        if self._record is None:
            return
        module = cast(RLModule, self.model)
        saved_class = records.class_name(self._record)
        if type(module).__qualname__ != saved_class:
            raise ValueError(f"The checkpoint holds a {saved_class}. Pass --model, or its run's --config.")
        for name in ("encoder", "addons"):
            if self._record["arguments"].get(name) and not module.init_arguments.get(name):
                raise ValueError(
                    f"The checkpoint has its own {name}. Pass --model.{name}, or its run's --config."
                )
        module.task, module.env_steps = self._record["task"], self._record["env_steps"]

    def instantiate_trainer(self, **kwargs: Any) -> pl.Trainer:
        parsed = self.config_init[self.subcommand]
        settings = {**vars(parsed.trainer), **kwargs}
        callbacks = _as_list(settings["callbacks"])
        evaluation, snapshot = parsed.evaluation, parsed.snapshot
        is_evaluated = any(
            isinstance(each, Evaluation) and each.prefix == evaluation.prefix for each in callbacks
        )
        if not is_evaluated and settings["limit_val_batches"] != 0:
            evaluation.is_optional = evaluation.env is None
            callbacks.append(evaluation)
        if self.subcommand != "fit":
            return pl.Trainer(**{**settings, "callbacks": callbacks, "logger": settings["logger"] or False})

        callbacks += affinity_flags.callbacks_of_code(self.config.fit.data.get("affinity"), callbacks)
        if settings["enable_checkpointing"] is not False and not any(
            isinstance(each, Snapshot) for each in callbacks
        ):
            callbacks.append(snapshot)
        if settings["enable_checkpointing"] is None:  # Snapshots take the place of Lightning's default files.
            settings["enable_checkpointing"] = any(
                isinstance(each, pl.callbacks.Checkpoint) for each in callbacks
            )
        # Only rank 0 makes a folder, and `Snapshot` tells the others of it.
        folder = self._earlier.folder if self._earlier else self._folder or _root(settings)
        held_folder = None
        if _is_first_rank() and not settings["fast_dev_run"]:
            held_folder = folder = self._take_folder(folder)
            callbacks += [self._run_record(folder), RunStatus(folder)]
        for each in callbacks:
            if isinstance(each, Snapshot):
                each.dirpath, each.held_folder = each.dirpath or folder / "snapshots", held_folder
        if self._resumes:
            self._resume_from(callbacks)
        if settings["logger"] is not False and not settings["barebones"]:
            chosen = [] if settings["logger"] is True else _as_list(settings["logger"])
            settings["logger"] = [FolderTensorBoard(folder), ProgressCSV(folder), *chosen]
        return pl.Trainer(**{**settings, "callbacks": callbacks, "default_root_dir": folder})

    def _take_folder(self, place: Path) -> Path:
        is_new = self._earlier is None and not (self._folder and place.is_dir())
        if self._earlier is None and self._folder is None:
            place = claim_folder(place)
        place.mkdir(parents=True, exist_ok=True)
        # First, or a run that is refused could remove the folder of one that is starting.
        self._cleanup.enter_context(holding(place, _UNDER_WAY.format(place)))
        taken = [name for name in ("config.yaml", "progress.csv") if (place / name).exists()]
        if taken and self._earlier is None:
            mend = "Change" if self._resumes else "Add --resume, or change"
            raise ValueError(f"{place} has a {taken[0]} already. {mend} --run_dir.")
        if is_new:
            self._cleanup.callback(discard_if_unused, place)
        return place

    def _run_record(self, folder: Path) -> RunRecord:
        config = self._dump_settings("fit", self.config)
        if self._earlier is None:
            identity = RunIdentity(origin=digest(config["ckpt_path"]) if config["ckpt_path"] else None)
        else:
            identity, config["ckpt_path"] = self._earlier.identity, self._earlier.config.get("ckpt_path")
        return RunRecord(folder, identity, sys.argv[1:], functools.partial(_resolve_config, config))

    def _resume_from(self, callbacks: list[pl.Callback]) -> None:
        snapshots = [each for each in callbacks if isinstance(each, Snapshot) and each.mode != "none"]
        if not snapshots:
            raise ValueError("--resume needs snapshots. Leave --snapshot.mode and checkpointing on.")
        if self._earlier is None or self._goes_back:
            return
        last = resuming.last_snapshot(self._earlier, Path(snapshots[0].dirpath or "").expanduser())
        start = last or self.config_init.fit.ckpt_path or self._earlier.config.get("ckpt_path")
        self.config_init.fit.ckpt_path = str(start) if start else None

    def _dump_settings(self, command: str, config: Namespace) -> dict[str, Any]:
        return yaml.safe_load(self._parser(command).dump(config[command], skip_none=False))


def _resolve_config(config: dict[str, Any], module: RLModule) -> dict[str, Any]:
    """The config with the values that were left to the module filled in."""
    plan = module.source.plan
    names = ("num_envs", "rollout_steps", "total_steps", "steps_per_epoch")
    resolved = {name: getattr(plan, name) for name in names if name in config["data"]}
    if plan.task is not None and not plan.is_offline:
        # The task is for checkpoints, and has no secrets. A config must be able to repeat the run.
        kwargs = redaction.fill(plan.task["kwargs"], config["data"].get("env_kwargs") or {})
        resolved |= {"env": config["data"].get("env") or plan.task["env"], "env_kwargs": kwargs or None}
    return {**config, "data": config["data"] | resolved}


def _is_first_rank() -> bool:
    return getattr(pl.utilities.rank_zero_only, "rank", 0) == 0


def _root(trainer_settings: dict[str, Any]) -> Path:
    return Path(trainer_settings["default_root_dir"] or "runs").expanduser()


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
