"""Run folders that the first release wrote go on working, and new ones say which format they have."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

import rl_lightning
from rl_lightning import VAEModule, load, read_runs, sweep
from rl_lightning.experiments import run_config
from tests.support.cli import cli, last
from tests.support.modules import MODULES

RELEASED = Path(__file__).parents[1] / "promises/v1-runs"
TINY = "--data.total_steps 16 --data.num_envs 2 --data.rollout_steps 8 --evaluation.episodes 1"
CORRECTED = (
    "AttentiveVAE",
    "BEAR",
    "BiGAN",
    "ConstrainedPPO",
    "Dreamer",
    "InverseModel",
    "OptionCritic",
    "PEARL",
)
NEW_SETTINGS = {"activation_fn": "relu", "critic_hidden_sizes": [32, 32], "ent_coef": "linear:0.01:0"}


class OwnVAE(VAEModule):
    pass


@pytest.fixture(autouse=True)
def released_runs():
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)


def read(path):
    return yaml.safe_load(Path(path).read_text())


def rewrite(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


@pytest.mark.parametrize("name", ["ppo", "vae"])
def test_a_released_config_repeats_its_run_and_the_two_are_one_experiment(name):
    cli(f"fit --config {name}/version_0/config.yaml --seed_everything 1")
    old, new = (read(f"{name}/version_{number}/config.yaml") for number in (0, 1))
    assert new["version"] == run_config.FORMAT_VERSION
    assert old["model"]["init_args"].keys() != new["model"]["init_args"].keys()
    header, row = str(read_runs(name).table()).splitlines()
    assert row.split()[1:3] == [name.upper(), "2"], header


def test_a_new_setting_tells_a_run_from_a_released_one():
    cli("fit --config ppo/version_0/config.yaml --model.log_std_init -1")
    table = str(read_runs("ppo").table())
    assert "log_std_init=0 " in table and "log_std_init=-1 " in table


def test_a_released_config_keeps_the_networks_that_it_had():
    config = read("ppo/version_0/config.yaml")
    addons = [{"class_path": "rl_lightning.ATC", "init_args": {"delta": 1}}]
    config["model"]["init_args"] |= {"encoder": "runs/atc", "addons": addons}
    upgraded = run_config.upgraded(config, "")["model"]["init_args"]
    assert upgraded["encoder"] == {"path": "runs/atc", "whole": True}
    assert upgraded["addons"][0]["init_args"] == {"delta": 1, "latent_size": None}


def test_upgrading_a_config_imports_none_of_its_addons(monkeypatch):
    Path("planted.py").write_text("from rl_lightning import ATC")
    monkeypatch.syspath_prepend(Path.cwd())
    config = read("ppo/version_0/config.yaml")
    config["model"]["init_args"]["addons"] = [{"class_path": "planted.ATC"}]
    run_config.for_its_module(run_config.settings_in(config, ""))
    assert sys.modules.pop("planted", None) is None


def test_a_released_lstm_goes_on_reading_the_reward():
    rewrite("ppo/version_0/config.yaml", "recurrent: false", "recurrent: 4")
    cli("fit --config ppo/version_0/config.yaml")
    assert load("ppo/version_1/snapshots/last.ckpt").policy.reads_reward
    assert len(str(read_runs("ppo").table()).splitlines()) == 2


@pytest.mark.parametrize("name", [name for name in MODULES if (RELEASED.parent / f"v1/{name}.ckpt").exists()])
def test_released_settings_are_grouped_with_todays_defaults_unless_the_module_was_corrected(name):
    stored = torch.load(RELEASED.parent / f"v1/{name}.ckpt", weights_only=True)["state_dict"]["_extra_state"]
    old = {f"model.{key}": value for key, value in stored["arguments"].items()}
    defaults = {
        f"model.{key}": each.default for key, each in getattr(rl_lightning, name).declared_settings.items()
    }
    added = {key: value for key, value in run_config.in_terms_of(old, defaults).items() if key not in old}
    is_alike = added == {key: value for key, value in defaults.items() if key not in old}
    assert is_alike == (name.removesuffix("Module") not in CORRECTED)


def test_a_modules_help_lists_its_settings_and_not_every_network(capsys):
    with pytest.raises(SystemExit):
        cli("fit --model.help PPOModule")
    said = capsys.readouterr().out
    assert "what follows each hidden layer" in " ".join(said.split()) and "torch.nn.Linear" not in said


@pytest.mark.parametrize("name", ["ppo", "vae"])
def test_a_released_run_resumes(name):
    cli(f"fit --resume --trainer.default_root_dir {name} --data.total_steps 80")
    assert load(f"{name}/version_0/snapshots/last.ckpt").env_steps == 80
    assert not Path(f"{name}/version_1").exists()


@pytest.mark.parametrize("command", ["validate", "test --config vae/version_0/config.yaml"])
def test_a_released_run_is_scored(command, capsys):
    cli(f"{command} --ckpt_path vae/version_0/snapshots/last.ckpt")
    assert "eval/return" in capsys.readouterr().out


@pytest.mark.usefixtures("forked")
def test_a_released_sweep_goes_on():
    snapshot = Path("sweep/seed=1/snapshots/last.ckpt")
    before = snapshot.read_bytes()
    assert [run.state for run in sweep("sweep.yaml")] == ["finished"] and snapshot.read_bytes() == before
    sweep("sweep.yaml", settings={"data.total_steps": 80})
    assert load(snapshot).env_steps == 80 and not list(Path("sweep/seed=1").glob(".attempt-*"))


def test_a_released_config_of_a_subclass_loses_what_that_omits():
    config = read("vae/version_0/config.yaml")
    config["model"]["class_path"] = f"{__name__}.OwnVAE"
    upgraded = run_config.upgraded(config, "")["model"]["init_args"]
    assert config["model"]["init_args"].keys() - upgraded.keys() == {"gamma", "normalize_rewards"}


@pytest.mark.parametrize(
    "arguments",
    [
        "--model VAEModule --model.gamma 0.9",
        "--config '{model: {class_path: VAEModule, init_args: {gamma: 0.9}}}'",
        "--config vae/version_0/config.yaml --model.gamma 0.9",
        "--config versioned.yaml",
    ],
)
def test_a_setting_that_would_be_ignored_is_refused_when_a_person_gives_it(arguments):
    Path("versioned.yaml").write_text(run_config.dump(read("vae/version_0/config.yaml")))
    with pytest.raises(SystemExit, match=r"VAEModule has no use for (gamma|normalize_rewards)"):
        cli(f"fit {arguments}")


@pytest.mark.parametrize(
    "command", ["fit --config ppo/version_0/config.yaml", "fit --resume --run_dir ppo/version_0", "plot ppo"]
)
def test_a_config_of_a_later_format_is_refused(command):
    rewrite("ppo/version_0/config.yaml", "seed_everything:", "version: 99\nseed_everything:")
    with pytest.raises(SystemExit, match=r"config\.yaml has format version 99\. Upgrade"):
        cli(command)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    compiled:", "    activation_fn: planted.Layer\n    compiled:"),
        ("    compiled:", "    activation_fn: {class_path: planted.Layer}\n    compiled:"),
        ("rl_lightning.VAEModule", "planted.Layer"),
    ],
)
def test_a_config_that_is_found_imports_nothing(old, new, monkeypatch):
    Path("planted.py").write_text("from torch.nn import ReLU as Layer")
    monkeypatch.syspath_prepend(Path.cwd())
    rewrite("vae/version_0/config.yaml", old, new)
    with pytest.raises(SystemExit, match="may name code to run"):
        cli("fit --resume --run_dir vae/version_0")
    assert len(read_runs("vae")) == 1 and "planted" not in sys.modules


def test_a_checkpoints_activation_imports_nothing(monkeypatch):
    Path("planted.py").write_text("from torch.nn import ReLU as Layer")
    monkeypatch.syspath_prepend(Path.cwd())
    checkpoint = torch.load("ppo/version_0/snapshots/last.ckpt", weights_only=True)
    checkpoint["state_dict"]["_extra_state"]["arguments"] |= {"activation_fn": "planted.Layer", "addons": []}
    torch.save(checkpoint, "edited.ckpt")
    with pytest.raises(SystemExit, match="activation_fn"):
        cli("test --ckpt_path edited.ckpt")
    assert "planted" not in sys.modules


@pytest.mark.parametrize("way", ["flags", "config", "sweep"])
@pytest.mark.usefixtures("forked")
def test_layers_and_an_entropy_schedule_are_set_and_resumed(way):
    if way == "sweep":
        sizes = {"data.total_steps": 16, "data.num_envs": 2, "data.rollout_steps": 8}
        grid = {f"model.{name}": [value] for name, value in NEW_SETTINGS.items()}
        folder = sweep(grid=grid, settings=sizes | {"evaluation.episodes": 1}, folder="runs")[0].path
    else:
        Path("own.yaml").write_text(yaml.dump({"model": NEW_SETTINGS | {"activation_fn": "torch.nn.ReLU"}}))
        flags = " ".join(
            f"--model.{name} {str(value).replace(' ', '')}" for name, value in NEW_SETTINGS.items()
        )
        cli(f"fit {flags if way == 'flags' else '--config own.yaml'} {TINY}")
        folder = Path(last(0)).parents[1]
    cli(f"fit --resume --run_dir '{folder}' --data.total_steps 32")
    module = load(folder / "snapshots/last.ckpt")
    kinds = {type(part) for part in module.modules()}
    assert nn.ReLU in kinds and nn.Tanh not in kinds and module.env_steps == 32
    assert any(weight.shape == (32, 32) for weight in module.parameters())
    assert module.init_arguments["ent_coef"] == "linear:0.01:0"
