"""`python -m tests.promises.interface` adds what is new in the public interface to its record."""

import contextlib
import inspect
import io
import json
import re
from pathlib import Path

import gymnasium

import rl_lightning
from rl_lightning import callbacks, nn, testing
from rl_lightning.core import recipes
from rl_lightning.experiments import presets
from rl_lightning.experiments.cli import main
from rl_lightning.experiments.results.run import Run
from rl_lightning.experiments.results.runs import Runs

RECORD = Path(__file__).with_name("interface.json")
COMMANDS = "fit validate test presets sweep plot play export collect"
METHODS = {
    "RLModule": "predict data_needs build_networks make_updates learn make_encoder add_update only_optimizer "
    "predict_values action_probabilities target_networks update_targets layer_sizes anneal",
    "RolloutModule": "with_targets encode losses",
    "ReplayModule": "replay_needs encode losses",
    "ActorCriticModule": "critic_losses actor_losses make_critics seen_by_critics",
    "PPOModule": "losses",
    "DQNModule": "losses predict_action_values",
    "SACModule": "critic_losses actor_losses",
    "TD3Module": "critic_losses actor_losses",
    "DIAYNModule": "predict choose_skill",
    "DreamerModule": "forecast",
    "WorldModelModule": "forecast",
    "AttentiveVAEModule": "find_objects",
    "DynamicsModule": "simulate",
    "PretrainingModule": "embed build_heads losses",
    "Addon": "build transform_collection transform_minibatch losses",
    "Policy": "initial_state draw_noise act",
    "Runs": "plot table",
    "Run": "curve",
}


def signature(parameters):
    """Each as `NAME` or `NAME=DEFAULT`, with its place in front if it can be passed by that."""
    return [
        f"{place}:" * (each.kind is each.POSITIONAL_OR_KEYWORD)
        + each.name
        + f"={each.default!r}" * (each.default is not each.empty)
        for place, each in enumerate(each for each in parameters.values() if each.name != "self")
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]


def flags(command):
    with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.suppress(SystemExit):
        main([command, "--help"])
    usage = printed.getvalue().partition("\n\n")[0]
    return sorted(set(re.findall(r"(?<![\w.-])--(?!trainer\.)[a-z_.]*[a-z]", usage)))


def interface():
    public = {
        name: getattr(home, name) for home in (rl_lightning, callbacks, testing) for name in home.__all__
    }
    del public["Trainer"]  # Lightning's own.
    found = {
        name: signature(
            recipes.parameters_of(each) if inspect.isclass(each) else inspect.signature(each).parameters
        )
        for name, each in public.items()
    }
    found["nn"] = sorted(nn.__all__)
    for owner, names in METHODS.items():
        for name in names.split():
            method = getattr((public | {"Run": Run, "Runs": Runs})[owner], name)
            found[f"{owner}.{name}"] = signature(inspect.signature(method).parameters)
    found |= {f"rl-lightning {command}": flags(command) for command in COMMANDS.split()}
    envs = sorted(name for name in gymnasium.registry if name.startswith("rl_lightning/"))
    return found | {"presets": sorted(presets.paths()), "envs": envs}


def recorded():
    return json.loads(RECORD.read_text()) if RECORD.exists() else {}


if __name__ == "__main__":
    record = recorded()
    for name, entries in interface().items():
        record[name] = list(dict.fromkeys([*record.get(name, []), *entries]))
    lines = (f" {json.dumps(name)}: {json.dumps(entries)}" for name, entries in sorted(record.items()))
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
