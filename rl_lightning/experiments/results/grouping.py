"""Which runs are repeats of one experiment, and the shortest labels that tell the experiments apart."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rl_lightning.core import checks
from rl_lightning.experiments.results.run import Run, natural_order

# These differ between repeats, and do not change what is learnt.
_INCIDENTAL = re.compile(
    r"(.*\.)?(seed|seed_everything|run_ID|exp_id|trial_name|exp_name|unique_id|ckpt_path|affinity|num_workers)"
    r"|(snapshot|git_infos)\..*|data\.(worker_.*|sampler|sampler_device|steps_per_epoch)|model\.compiled"
    r"|trainer\.(?!callbacks|max_steps|max_epochs|precision|devices|num_nodes).*"
)
_BUDGETS = ("data.total_steps", "trainer.max_steps", "trainer.max_epochs", "trainer.devices")
_NAMES = ("library", "preset", "model", "algorithm", "data.env", "folder")
"""Keys whose value says enough without them."""


class Group(NamedTuple):
    env: str
    label: str
    runs: list[Run]


def group_runs(runs: Sequence[Run], group_by: str | Sequence[str] | None) -> list[Group]:
    envs = _panels(runs)
    facts = _facts(runs, with_defaults=group_by is not None)
    if group_by is None:
        keys = _telling_keys(runs, envs, facts)
    else:
        known = {key for each in facts for key in each}
        keys = [_full_name(key, known) for key in ([group_by] if isinstance(group_by, str) else group_by)]
    # Beside another library's runs, the algorithm is worth naming even if it is the only one.
    named = ["library", "model", "algorithm"] if group_by is None and "library" in keys else []
    keys = list(dict.fromkeys([*named, *keys]))
    short = short_names(keys)
    groups: dict[tuple[str, str], list[Run]] = {}
    # A key has no place in a label if nothing of the same library differs in it.
    values = {(each["library"], key, each.get(key)) for each in facts for key in keys}
    counts = Counter((library, key) for library, key, _ in values)
    for run, env, own in zip(runs, envs, facts, strict=True):
        shown = [
            key
            for key in keys
            if key in own and (group_by or key in named or counts[own["library"], key] > 1)
        ]
        parts = [own[key] if key in _NAMES else f"{short[key]}={own[key]}" for key in shown]
        label = ", ".join(filter(None, parts)) or own.get("model") or own.get("algorithm") or "runs"
        groups.setdefault((env, label), []).append(run)
    order = sorted(groups, key=lambda pair: (natural_order(pair[0]), natural_order(pair[1])))
    return [Group(*pair, groups[pair]) for pair in order]


def short_names(keys: Sequence[str]) -> dict[str, str]:
    """The last part of each, where no other key ends in it."""
    ends = [key.rpartition(".")[2] for key in keys]
    return {key: end if ends.count(end) == 1 else key for key, end in zip(keys, ends, strict=True)}


def as_text(key: str, value: Any) -> str:
    if key == "model" and isinstance(value, str):
        return value.rpartition(".")[2].removesuffix("Module") or value
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _panels(runs: Sequence[Run]) -> list[str]:
    """Versions of an env share a panel, so that old results stand beside new ones."""
    stems = [re.sub(r"^.*/|(NoFrameskip)?-v\d+$|_", "", run.env or "").casefold() for run in runs]
    titles: dict[str, set[str]] = {}
    for run, stem in zip(runs, stems, strict=True):
        if run.env:
            titles.setdefault(stem, set()).add(run.env)
    if len(titles) == 1:  # Then a run that does not name its env is taken to be on this one.
        stems = [*titles] * len(runs)
    return [" / ".join(sorted(titles.get(stem, ()))) for stem in stems]


def _facts(runs: Sequence[Run], with_defaults: bool) -> list[dict[str, str]]:
    models = [str(run.settings.get("model")) for run in runs]
    later = {model: run for model, run in zip(models, runs, strict=True) if (run.config_version or 0) > 1}
    every = [
        (run.settings if with_defaults else {}) | run.traits(later.get(model))
        for model, run in zip(models, runs, strict=True)
    ]
    folders = {each["folder"] for each in every} - {""}
    root = os.path.commonpath([Path(folder).parent for folder in folders]) if folders else ""
    for each in every:
        each["folder"] = each["folder"] and Path(each["folder"]).relative_to(root).as_posix()
    return [{key: as_text(key, _canonical(value)) for key, value in each.items()} for each in every]


def _canonical(value: Any) -> Any:
    """One spelling for equal values. A class's arguments may be reordered, or gain some that are None."""
    if isinstance(value, dict):
        return {key: _canonical(value[key]) for key in sorted(value, key=str) if value[key] is not None}
    if isinstance(value, list):
        return [_canonical(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _telling_keys(runs: Sequence[Run], envs: list[str], facts: list[dict[str, str]]) -> list[str]:
    """Each splits the runs further than those before it. So a preset's many settings go by its name."""
    swept = dict.fromkeys(key for run in runs for key in run.variant)
    others = dict.fromkeys(key for each in facts for key in each if not _INCIDENTAL.fullmatch(key))
    candidates = [
        "library",
        *swept,
        "model",
        "algorithm",
        *sorted(others, key=lambda key: (key == "folder", key in _BUDGETS, not key.startswith("model."))),
    ]
    keys: list[str] = []
    identities: list[Any] = list(envs)
    for key in candidates:
        finer = [(identity, each.get(key)) for identity, each in zip(identities, facts, strict=True)]
        if len(set(finer)) > len(set(identities)):
            keys.append(key)
            identities = finer
    return keys


def _full_name(key: str, known: set[str]) -> str:
    matches = [key] if key in known else sorted(name for name in known if name.endswith(f".{key}"))
    if len(matches) > 1:
        raise ValueError(f"group_by={key!r} could be {' or '.join(matches)}. Give the full name.")
    if not matches:
        ends = {name.rpartition(".")[2] for name in known}
        raise ValueError(f"No run has a setting {key!r} to group by.{checks.suggestion(key, known | ends)}")
    return matches[0]
