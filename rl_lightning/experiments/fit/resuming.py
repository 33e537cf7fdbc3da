"""`fit --resume`: finding the run that a command goes on with, and that run's own last snapshot."""

import copy
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rl_lightning.callbacks.snapshot_folder import LAST, MARKS_KEY
from rl_lightning.core import configs, redaction
from rl_lightning.experiments import run_config
from rl_lightning.experiments.fit.arguments import as_config
from rl_lightning.experiments.fit.named_code import named_code
from rl_lightning.experiments.run_config import SECTIONS
from rl_lightning.experiments.run_folders.provenance import CHECKPOINT_KEY, RunIdentity, digest, versions
from rl_lightning.training import records
from rl_lightning.training.lightning.checkpoints import read_checkpoint

# How long a run lasts, where it runs and how it is watched. Any other setting tells two runs apart.
_FREE = re.compile(
    r"(trainer|evaluation|snapshot)\..*|model\.compiled|seed_everything|ckpt_path|weights_only"
    r"|data\.(total_steps|steps_per_epoch|affinity|num_workers|worker_.*|sampler_device)"
)
# A run's config has the values that these came to, and None asks for no others.
_RESOLVED = re.compile(r"data\.(env|env_kwargs(\..*)?|num_envs|rollout_steps)")
_WATCHING = re.compile(r"rl_lightning\..*(Evaluation|Snapshot|Video|LearningCurve)|(pytorch_)?lightning\..*")
_WHOLE_LISTS = ("callbacks", "logger", "plugins")


class EarlierRun(NamedTuple):
    folder: Path
    config: dict[str, Any]
    identity: RunIdentity


class Search:
    """For the run that a command means.

    Args:
        given: the user's arguments.
        resolve: gives every setting that some arguments come to.
        names_model: whether the command chooses the module.
    """

    def __init__(
        self, given: Sequence[str], resolve: Callable[[list[str]], dict[str, Any]], names_model: bool
    ) -> None:
        self._given, self._resolve = list(given), resolve
        self.asked = resolve(["--seed_everything=true", *given])
        self._wanted = _headlines(self.asked) | ({} if names_model else {"model": None})
        self._checkpoint_path: str | None = self.asked.get("ckpt_path")
        self.near_miss: str | None = None
        """Why the newest run of the same module, env and seed was passed over."""

    def under(self, root: Path) -> EarlierRun | None:
        """The newest that fits."""
        for _, folder in sorted(versions(root), reverse=True):
            if (run := _read_run(folder)) and not self._other_headlines(run):
                if not (differences := self._other_origin(run) or self._other_settings(run)):
                    return run
                self.near_miss = self.near_miss or f"The run in {folder} has {differences}"
        return None

    def at(self, folder: Path) -> EarlierRun | None:
        if (run := _read_run(folder)) and (
            differences := self._other_headlines(run) or self._other_origin(run) or self._other_settings(run)
        ):
            raise ValueError(
                f"The run in {folder} has {differences}. For another run, change --run_dir. It can start "
                "from this one's snapshot, with --ckpt_path."
            )
        return run

    def settings_of(self, run: EarlierRun) -> str:
        """As an argument, which the user's override."""
        settings = self._trusted(run)
        for option in (each.partition("=")[0] for each in self._given):
            # A list that the command appends to is dropped, or it would get the same items again.
            if appends := re.fullmatch(r"--(\w+)\.(?:init_args\.)?(\w+)\+", option):
                section = settings.get(appends[1]) or {}
                section.get("init_args", section).pop(appends[2], None)
        return as_config(settings)

    def goes_back_in(self, run: EarlierRun) -> bool:
        """Whether the command names one of the run's own checkpoints."""
        if self._checkpoint_path is None or not Path(self._checkpoint_path).is_file():
            return False
        if CHECKPOINT_KEY in self._checkpoint:
            return run.identity.marks(self._checkpoint)
        return Path(self._checkpoint_path).resolve().is_relative_to(run.folder.resolve())

    @functools.cached_property
    def _checkpoint(self) -> dict[str, Any]:
        return read_checkpoint(str(self._checkpoint_path))

    @functools.cached_property
    def _digest(self) -> str | None:
        return digest(str(self._checkpoint_path))

    def _other_headlines(self, run: EarlierRun) -> str:
        own = _headlines(run.config)
        names = (name for name, value in self._wanted.items() if value not in (None, own[name]))
        return " and ".join(f"the {name} {own[name]}, not {self._wanted[name]}" for name in names)

    def _other_origin(self, run: EarlierRun) -> str:
        if self._checkpoint_path is None or self.goes_back_in(run):
            return ""
        if run.identity.origin is None:
            is_origin = run.config.get("ckpt_path") == self._checkpoint_path
        else:
            is_origin = run.identity.origin == self._digest
        return "" if is_origin else f"neither written {self._checkpoint_path} nor started from it"

    def _other_settings(self, run: EarlierRun) -> str:
        own = configs.flatten(self._resolve([as_config(self._trusted(run))]))
        wanted = configs.flatten(self._resolve([self.settings_of(run), *self._given]))
        if self.asked["trainer"]["callbacks"] is not None:
            own["callbacks"], wanted["callbacks"] = map(_steering_callbacks, (run.config, self.asked))
        for settings in (own, wanted):  # Our samplers only say where envs run.
            if str(settings.get("data.sampler")).isalpha():
                settings.pop("data.sampler", None)
        names = [
            name
            for name in sorted(own.keys() | wanted.keys())
            if own.get(name) != wanted.get(name)
            and not (_FREE.fullmatch(name) or (wanted.get(name) is None and _RESOLVED.fullmatch(name)))
        ]
        return " and ".join(
            f"another {name}"
            if redaction.may_hold_secrets(name)
            else f"{name}={own.get(name)}, not {wanted.get(name)}"
            for name in names  # An env's argument may be a secret.
        )

    def _trusted(self, run: EarlierRun) -> dict[str, Any]:
        """Its settings, less those that the command replaces whole. It may be a copy from anywhere."""
        settings = {name: copy.deepcopy(run.config[name]) for name in SECTIONS if name in run.config}
        for name in _WHOLE_LISTS:
            if self.asked["trainer"][name] is not None:
                settings["trainer"].pop(name, None)
        settings["trainer"].pop("default_root_dir", None)  # It may have been moved.
        if unasked := named_code(settings) - named_code(self.asked):
            path, (name, value) = run.folder / "config.yaml", min(unasked)
            said = name if redaction.may_hold_secrets(name) else f"{name}={value!r}"
            raise ValueError(
                f"{path} may name code to run, in {said}, and --resume runs only code that the command "
                f"names. Repeat the run's own command, or add --config {path} if you trust that file. For a "
                "new run, pass a --run_dir."
            )
        seed = run.config.get("seed_everything")
        return run_config.for_its_module(settings) | (
            {"seed_everything": seed} if isinstance(seed, int) else {}
        )


def last_snapshot(run: EarlierRun, folder: Path) -> Path | None:
    """The run's own. Another that shares the folder may have moved it aside."""
    is_inside = folder.resolve().is_relative_to(run.folder.resolve())
    aside = sorted(folder.glob(f"earlier-*/{LAST}"), key=lambda path: (len(str(path)), path), reverse=True)
    paths = [path for path in (folder / LAST, *aside) if path.is_file()]
    for path in paths:
        checkpoint = read_checkpoint(path)
        if run.identity.marks(checkpoint):
            return path
        if run.identity.has_unmarked and (
            (is_inside and path.parent == folder)
            or (MARKS_KEY not in checkpoint and _could_be_of(run, checkpoint, path))
        ):
            return path
    if paths and (run.identity.has_unmarked or (is_inside and paths[0].parent == folder)):
        raise ValueError(
            f"{paths[0]} is not from the run in {run.folder}. To go on from it in a new run, pass it as "
            "--ckpt_path. To start this run afresh, move it away."
        )
    return None


def _could_be_of(run: EarlierRun, checkpoint: dict[str, Any], path: Path) -> bool:
    """For a checkpoint from before they named their run, by its seed, env and numbers."""
    record, data = records.find_record(checkpoint, path), run.config.get("data") or {}
    if (seed := data.get("seed")) is None:
        generator = torch.Generator().manual_seed(int(run.config.get("seed_everything") or 0))
        seed = int(torch.randint(2**31, (), generator=generator))
    arguments = run.config["model"].get("init_args") or {}
    return (
        record["evaluation_seed"] == seed
        and (record["task"] is None or data.get("env") in (None, record["task"]["env"]))
        and all(
            record["arguments"].get(name, value) == value
            for name, value in arguments.items()
            if isinstance(value, int | float)
        )
    )


def _headlines(config: dict[str, Any]) -> dict[str, Any]:
    seed = config.get("seed_everything")
    return {
        "model": (config.get("model") or {}).get("class_path"),
        "env": (config.get("data") or {}).get("env"),
        "data set": (config.get("data") or {}).get("path"),
        "data seed": (config.get("data") or {}).get("seed"),
        "seed": None if isinstance(seed, bool) else seed,
    }


def _steering_callbacks(config: dict[str, Any]) -> list[Any]:
    """Those that may change what is learnt."""
    given = config["trainer"].get("callbacks") or []
    return [
        each
        for each in (given if isinstance(given, list) else [given])
        if not (isinstance(each, dict) and _WATCHING.fullmatch(str(each.get("class_path"))))
    ]


def _read_run(folder: Path) -> EarlierRun | None:
    if not (path := folder / "config.yaml").is_file():
        return None
    try:
        _headlines(config := configs.read(path))
        config |= {"trainer": dict(config["trainer"])}
    except (ValueError, AttributeError, KeyError, TypeError):
        raise ValueError(f"{path} is not a run's config. Mend it, or move its folder away.") from None
    return EarlierRun(folder, run_config.settings_in(config, path), RunIdentity.read(folder))
