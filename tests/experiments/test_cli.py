import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import pytest
import yaml

from rl_lightning import A2CModule, load
from rl_lightning.callbacks import AsyncThrottle
from rl_lightning.experiments import presets
from rl_lightning.experiments.cli import main
from rl_lightning.experiments.fit import lightning_cli
from rl_lightning.experiments.run_folders.loggers import ProgressCSV
from tests.support.cli import SHORT, cli, last, rows
from tests.support.helpers import NormEncoder, are_identical


def test_a_runs_folder_holds_all_that_it_takes_to_repeat_it():
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    arguments = ["fit", "--model.gamma", "0.5", "--preset", "ppo-cartpole", *SHORT.split()]
    arguments += ["--data.steps_per_epoch=256", "--trainer.default_root_dir", "my runs; $HOME"]
    done = subprocess.run([sys.executable, "-m", "rl_lightning", *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and "warn" not in done.stderr.lower() and ".py:" not in done.stderr, (
        done.stderr
    )

    run = Path("my runs; $HOME/version_0")
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert (config["model"]["init_args"]["gamma"], config["model"]["init_args"]["n_epochs"]) == (0.5, 20)
    assert config["data"]["total_steps"] == 500
    assert shlex.split((run / "command.txt").read_text()) == ["rl-lightning", *arguments]
    assert "\ntorch==" in (run / "packages.txt").read_text()
    assert (run / "git.txt").read_bytes() == subprocess.check_output([*git, "rev-parse", "HEAD"])
    assert [row["env_steps"] for row in rows(run / "progress.csv")] == ["256", "512"]
    assert all(row["train/return"] and row["eval/return"] for row in rows(run / "progress.csv"))
    assert list(run.glob("events.out.tfevents.*"))

    main(["fit", "--config", str(run / "config.yaml")])
    assert are_identical(
        load(run / "snapshots/last.ckpt"), load(run.parent / "version_1/snapshots/last.ckpt")
    )


def test_every_preset_is_listed(capsys):
    cli("presets")
    assert set(presets.paths()) <= {line.partition(" ")[0] for line in capsys.readouterr().out.splitlines()}


@pytest.mark.parametrize("name", presets.paths())
def test_every_preset_runs(name):
    text = presets.paths()[name].read_text()
    extras = {"LunarLander": "Box2D", "dm_control/": "dm_control", "envpool/": "envpool", "popgym-": "popgym"}
    extras |= {"MiniGrid-": "minigrid"}
    for suite, package in extras.items():
        if suite in text:
            pytest.importorskip(package)  # The newest Pythons have no wheel of it.
    if "Procgen" in text and not find_library("Qt5Gui"):
        pytest.skip("Procgen needs Qt")
    steps, small = 108, ""  # The usual warm-up, and a few updates.
    if re.search("GPU|PPO|A2C|OptionCritic|PlayerObserver", text):
        steps, small = 8, "--data.rollout_steps 4" + " --data.num_envs 2" * ("GPU" in text)
    if collecting := re.search("Its data: rl-lightning (.*)", text):
        cli(f"{collecting[1]} --steps 100")
        steps, small = 2, ""
    small += f" --data.total_steps {steps} --evaluation.max_episode_steps 2 --model.compiled false"
    cli(f"fit --preset={name} {SHORT} {small}")
    assert load(last(0)).env_steps >= steps


@pytest.mark.parametrize("choice", ["--model A2CModule", "--preset a2c-cartpole"])
def test_each_module_starts_from_its_own_defaults(choice):
    cli(f"fit {choice} {SHORT}")
    module = load(last(0))
    assert (module.gae_lambda, module.normalize_advantage) == (1, False)
    assert module.optimization.factory.__name__ == "RMSprop"


def test_validate_and_test_need_only_the_checkpoint(capsys):
    cli(f"fit --model A2CModule --model.recurrent true --data.env Pendulum-v1 {SHORT}")
    assert isinstance(load(last(0)), A2CModule)
    logged = rows("runs/version_0/progress.csv")[-1]["eval/return"]
    cli(f"validate --ckpt_path {last(0)} --evaluation.episodes 2")
    assert logged[:10] in capsys.readouterr().out
    cli(f"test --ckpt_path {last(0)} --evaluation.episodes 2")
    printed = capsys.readouterr().out
    assert "eval/return" in printed and logged[:10] not in printed
    assert [path.name for path in Path("runs").iterdir()] == ["version_0"]


def test_on_resume_the_command_line_beats_the_checkpoint():
    cli(f"fit --preset ppo-cartpole --model.optimizer AdamW --model.hidden_sizes [8] {SHORT}")
    cli(f"fit --ckpt_path {last(0)} --model.gamma 0.5 {SHORT} --data.total_steps 1e3")
    resumed = load(last(1))
    assert (resumed.gamma, resumed.n_epochs, resumed.env_steps) == (0.5, 20, 512 + 2048)


def test_yaml_can_name_an_encoder_an_addon_and_an_env():
    Path("mine.yaml").write_text(
        "model:\n"
        "  class_path: PPOModule\n"
        "  init_args:\n"
        "    learning_rate: 3e-4\n"
        "    encoder: {class_path: tests.support.helpers.NormEncoder, init_args: {width: 5}}\n"
        "    addons: [{class_path: tests.support.helpers.Scaled, init_args: {scale: 2.0}}]\n"
        "data: {env: tests.support.envs.Masked, rollout_steps: 8}\n"
    )
    cli(f"fit --config mine.yaml {SHORT}")
    loaded = load(last(0))
    assert isinstance(loaded.policy.encoder.network, NormEncoder)
    assert (loaded.policy.encoder.size, loaded.addons[0].scale) == (5, 2)
    with pytest.raises(SystemExit, match=r"--model\.encoder"):
        cli(f"validate --ckpt_path {last(0)}")
    cli(f"validate --ckpt_path {last(0)} --config runs/version_0/config.yaml")


def test_a_run_can_be_given_its_folder_which_is_then_its_alone():
    line = f"fit --preset a2c-cartpole {SHORT} --run_dir 'my run' --seed_everything"
    cli(f"{line} 1")
    assert json.loads(Path("my run/status.json").read_text())["state"] == "finished"
    for flags, message in [("1", "Add --resume"), ("2 --resume", "has the seed 1, not 2")]:
        with pytest.raises(SystemExit, match=message):
            cli(f"{line} {flags}")
    cli(f"{line} 1 --resume --data.total_steps 600")
    assert load("my run/snapshots/last.ckpt").env_steps == 640 and not Path("runs").exists()


@pytest.mark.parametrize("command", ["", "sweep", "plot", "play", "export"])
def test_help_loads_no_heavy_package(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "rl_lightning", *command.split(), "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert f"usage: rl-lightning {command}" in done.stdout
    assert not {"torch", "numpy"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_a_built_wheel_trains_outside_the_checkout():
    root = Path(__file__).parents[2]
    shutil.copytree(
        root / "rl_lightning", "source/rl_lightning", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(root / name, "source")
    install = "-m pip install -q --no-deps --no-index --no-build-isolation --target installed ./source"
    subprocess.run([sys.executable, *install.split()], check=True)
    for pattern in ("**/*.py", "**/*.h", "**/*.yaml"):
        shipped, written = (
            {path.relative_to(each) for path in each.glob(f"rl_lightning/{pattern}")}
            for each in (Path("installed"), root)
        )
        assert shipped == written
    command = ["installed/bin/rl-lightning", "fit", "--preset", "ppo-cartpole", *SHORT.split()]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(Path("installed").absolute())}, check=True)
    assert load(last(0)).env_steps == 512


def test_unseeded_runs_differ(monkeypatch):
    for _ in range(2):
        monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
        cli(f"fit --preset a2c-cartpole {SHORT}")
    assert not are_identical(load(last(0)), load(last(1)))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("0slt_4cpu_0gpu_2gpr_1ass_1alt", ("cpu", 2, "alternating", 1)),
        ("1slt_8cpu_4gpu_1ass_1sgr", ("gpu", [2], "batched", 1)),
        ("0slt_4cpu", ("cpu", 1, "auto", 0)),
    ],
)
def test_an_affinity_code_becomes_the_arguments_that_it_implies(code, expected, monkeypatch):
    def trainer(**settings):
        throttles = sum(isinstance(each, AsyncThrottle) for each in settings["callbacks"])
        sys.exit((settings["accelerator"], settings["devices"], samplers[0], throttles))

    def note_sampler(self):
        samplers.append(self.datamodule.sampler)
        monkeypatch.setattr(lightning_cli.pl, "Trainer", trainer)
        make_trainer(self)

    samplers, make_trainer = [], lightning_cli.CLI.instantiate_trainer
    monkeypatch.setattr(lightning_cli.CLI, "instantiate_trainer", note_sampler)
    with pytest.raises(SystemExit) as stop:
        cli(f"fit --data.affinity {code}")
    assert stop.value.code == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fti", "Did you mean 'fit'"),
        ("fit --preset ppo-cartpol", "Did you mean 'ppo-cartpole'"),
        ("fit --data.env CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("fit --model.gamma 2", "gamma must be"),
        ("fit --data.num_envs 0", "num_envs must be"),
        ("fit --trainer.gradient_clip_val 1", "max_grad_norm"),
        ("validate", "needs --ckpt_path"),
        ("test --ckpt_path nowhere.ckpt", "no checkpoint file"),
    ],
)
def test_bad_input_ends_in_one_message_and_leaves_no_run(line, message):
    with pytest.raises(SystemExit, match=message):
        cli(line)
    assert not list(Path().glob("runs/*"))


def test_progress_csv_widens_merges_and_keeps_names_as_text():
    log = ProgressCSV(Path())
    log.log_metrics({"a": 1}, 16_777_217)
    log.log_metrics({'b,"é"\n': 2}, 16_777_217)
    log.log_metrics({"a": 3}, 16_777_218)
    log.log_metrics({"=c": 4}, 16_777_219)
    assert rows("progress.csv") == [
        {"env_steps": "16777217", "a": "1.0", 'b,"é"\n': "2.0", "'=c": ""},
        {"env_steps": "16777218", "a": "3.0", 'b,"é"\n': "", "'=c": ""},
        {"env_steps": "16777219", "a": "", 'b,"é"\n': "", "'=c": "4.0"},
    ]
