"""Which algorithm each check and each published score speaks for."""

import collections

from benchmarks import records
from benchmarks.learning.__main__ import CHECKS, NAMED_CHECKS
from benchmarks.published import targets
from rl_lightning.core import configs
from rl_lightning.experiments import presets

# Public tasks that are registered under our own name.
_PORTS = ("CartPoleNoVelocity", "TensorCartPole", "POMDP", "HalfCheetahVel")


def subject(preset, changes=None):
    """The module of a preset, or the addon or the kind of replay that the preset is for."""
    config = configs.read(presets.find(preset))
    addons = config["model"].get("init_args", {}).get("addons")
    path = addons[-1]["class_path"] if addons else config["model"]["class_path"]
    other = (changes or {}).get("model", path)
    other = other if isinstance(other, str) else f"{other.__module__}.{other.__name__}"
    path = other if other.startswith("rl_lightning.") else path  # A check's own subclass only takes notes.
    return "hindsight" if config["data"].get("hindsight") else path.rpartition(".")[2]


def is_public(check):
    env = (check.changes or {}).get("data.env", presets.find(check.preset).read_text("utf-8"))
    is_ours = not isinstance(env, str) or "rl_lightning/" in env
    return isinstance(env, str) and (not is_ours or any(port in env for port in _PORTS))


def by_algorithm():
    """For each, `{name: outcome}` of its published scores, and of its ablations on public and on own tasks.

    An outcome is whether it holds, or None if it has not been measured.
    """
    found = collections.defaultdict(lambda: ({}, {}, {}))
    scores, learned = targets.entries(), records.read("learning")
    for name, target in targets.TARGETS.items():
        results = scores.get(name, {}).get("results")
        verdict = results and targets.verdict(name, results["scores"], results.get("costs"))
        found[subject(target.preset or name)][0][name] = verdict and verdict in targets.HOLDS
    for name, checks in (CHECKS | NAMED_CHECKS).items():
        holds = all(row["passes"] for row in learned[name]["results"]) if name in learned else None
        for check in filter(lambda check: check.ablation is not None, checks):
            found[subject(check.preset, check.changes)][1 if is_public(check) else 2][name] = holds
    return dict(sorted(found.items(), key=lambda pair: pair[0].lower()))
