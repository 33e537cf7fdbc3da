"""What newcomers type either works, or is answered with what to type."""

import runpy
import sys
from pathlib import Path

import gymnasium
import pytest
import yaml

import rl_lightning
from rl_lightning import DQNModule, PPOModule, load
from rl_lightning.core import argument_advice, recipes
from rl_lightning.training.lightning_package import pl
from tests.support.cli import cli

SCRIPT = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
from torch import nn
from rl_lightning import PPOModule
from rl_lightning.callbacks import Snapshot
from tests.support.helpers import small_data, small_ppo, trainer

class Mine(nn.Flatten):
    def __init__(self, space):
        super().__init__()

class MyPPO(PPOModule):
    pass

class MyPole(CartPoleEnv):
    pass

gymnasium.register("MyPole-v0", "__main__:MyPole", max_episode_steps=5)

def main():
    trainer(Snapshot(dirpath="run")).fit(small_ppo(MyPPO, encoder=Mine), small_data("MyPole-v0"))

if __name__ == "__main__":
    main()
"""


class Variant(PPOModule):
    def __init__(self, **settings):
        super().__init__(**settings)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: PPOModule(n_steps=8), "use rollout_steps of the DataModule"),
        (lambda: Variant(n_steps=8), "use rollout_steps of the DataModule"),
        (lambda: DQNModule(n_steps=3), "n-step returns, use n_step of the module"),
        (lambda: DQNModule(buffer_size=3), "replay_capacity of the DataModule"),
        (lambda: PPOModule(policy_kwargs={}), "activation_fn and log_std_init, .*sizes for net_arch"),
        (lambda: PPOModule(net_arch=[4]), "hidden_sizes of the module, .* critic_hidden_sizes of the module"),
        (lambda: rl_lightning.SamplerDataModule(activation_fn="relu"), "Use activation_fn of the module"),
        (lambda: PPOModule(seed=0), "seed of the DataModule"),
        (lambda: PPOModule("MlpPolicy", "CartPole-v1"), "follow from the observation space"),
        (lambda: rl_lightning.SamplerDataModule(n_steps=8), "use rollout_steps of the DataModule"),
        (lambda: rl_lightning.MultiTaskDataModule("Any-v0", n_envs=8), "use num_envs of the DataModule"),
        (lambda: rl_lightning.callbacks.Evaluation(n_eval_episodes=8), "use episodes of the Evaluation"),
        (lambda: rl_lightning.callbacks.Snapshot(save_freq=8), "use steps_per_epoch of the DataModule"),
        (lambda: PPOModule(GAMMA=0.9), "Did you mean 'gamma'"),
    ],
)
def test_another_librarys_argument_is_answered_with_ours(make, advice):
    with pytest.raises(TypeError, match=advice):
        make()


def test_all_advice_names_an_argument_that_exists():
    owners = {
        "model": [PPOModule, rl_lightning.TD3Module],
        "data": [rl_lightning.SamplerDataModule],
        "trainer": [pl.Trainer],
        "evaluation": [rl_lightning.callbacks.Evaluation],
        "snapshot": [rl_lightning.callbacks.Snapshot],
    }
    for place in argument_advice._PLACES.values():
        owner, name = place.split(".")
        assert any(name in recipes.parameters_of(each) for each in owners[owner]), place


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--model.n_steps 8", "use --data.rollout_steps"),
        ("--model.policy_kwargs '{net_arch: [4]}'", "critic_hidden_sizes for net_arch"),
        ("--data.n_envs 8", "use --data.num_envs"),
        ("--total_timesteps 8", "use --data.total_steps"),
        ("--model.hidden_sizes 64x64", r"list of layer widths such as \[64,64\]"),
        ("--seed_everything -1", "seed_everything must be a whole number of at least 0"),
        ("--seed=5e9", r"below 2\*\*32"),
        ("--config '{seed_everything: -1}'", "seed_everything must be"),
        ("--data.seed -1", "seed must be a whole number of at least 0"),
    ],
)
def test_a_wrong_flag_is_answered_with_the_right_one(flags, advice):
    with pytest.raises(SystemExit, match=advice):
        cli(f"fit --data.env CartPole-v1 {flags}")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "widths"),
    [
        ("--model.hidden_sizes 64,32", [64, 32]),
        ("--model.hidden_sizes 64 32", [64, 32]),
        ("--model.hidden_sizes [64, 32]", [64, 32]),
        ("--model.hidden_sizes=64", [64]),
        ("--config typed.yaml", [64, 32]),
    ],
)
def test_widths_are_read_as_they_are_typed(flags, widths, capsys):
    Path("typed.yaml").write_text("model:\n  init_args:\n    hidden_sizes: 64, 32\n")
    with pytest.raises(SystemExit):
        cli(f"fit {flags} --data.env_kwargs.hidden_sizes 1,2 --print_config")
    config = yaml.safe_load(capsys.readouterr().out)
    assert config["model"]["init_args"]["hidden_sizes"] == widths
    assert config["data"]["env_kwargs"] == {"hidden_sizes": "1,2"}


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_a_training_scripts_classes_are_found_once_it_is_named(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path.cwd())])
    monkeypatch.setitem(gymnasium.registry, "MyPole-v0", gymnasium.spec("CartPole-v1"))
    Path("my_training.py").write_text(SCRIPT)
    Path("unguarded.py").write_text(SCRIPT + "main()\n")
    Path("unrelated.py").touch()
    runpy.run_path("my_training.py", run_name="__main__")
    with pytest.raises(ValueError, match="from train import MyPPO"):
        load("run/last.ckpt")
    for flags, advice in {
        "": "MyPPO was defined in the training script.* `--import train.py`",
        "--import unrelated.py": "has not been imported with unrelated. It must be defined at the top level",
        "--import unguarded.py": "would train again, in line 26. Put the lines that train under",
        "--import unguarded": "would train again",
    }.items():
        with pytest.raises(SystemExit, match=advice):
            cli(f"export run {flags}")
    for command in ("export -o policy.pt2 --import my_training", "play --episodes 1 --import my_training.py"):
        cli(f"{command} run")
        del sys.modules["my_training"]
    del sys.modules["unrelated"]
    assert Path("policy.pt2").exists() and "length 5" in capsys.readouterr().out
