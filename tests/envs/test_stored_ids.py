"""Ids with modules, what a file may name as an env, and secrets in an env's arguments."""

import sys
from pathlib import Path

import gymnasium
import pytest

from rl_lightning import SamplerDataModule, collect, load
from rl_lightning.callbacks import Evaluation, Snapshot
from rl_lightning.core import redaction
from rl_lightning.envs.maker import EnvMaker, maker_of_task
from rl_lightning.envs.tasks import Counter
from rl_lightning.experiments.cli import main
from tests.support.helpers import fit, small_data, trainer

PACKAGE = """
import pathlib, gymnasium
pathlib.Path("imported").touch()
gymnasium.register("Mine-v0", "rl_lightning.envs.tasks:Counter")
def make(): return gymnasium.make("Mine-v0")
"""


@pytest.fixture
def forget_package(monkeypatch):
    def forget():
        sys.modules.pop("my_envs", None)
        gymnasium.registry.pop("Mine-v0", None)
        Path("imported").unlink(missing_ok=True)

    Path("my_envs.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield forget
    forget()


def validated(module, **settings):
    return trainer().validate(module, SamplerDataModule(**settings), verbose=False)[0]["eval/return"]


def test_an_id_with_its_module_is_stored_but_a_checkpoint_does_not_import_it(forget_package):
    with pytest.raises(ValueError, match=r"--data.env my_package:Mine-v0.*--import my_package"):
        fit(None, small_data("Mine-v0"))
    fit(None, small_data("my_envs:Mine-v0"), Snapshot(dirpath="."))
    assert validated(load("last.ckpt")) == 5
    forget_package()
    with pytest.raises(ValueError, match="--import my_envs"):
        validated(load("last.ckpt"))
    assert not Path("imported").exists()
    for command in (["play", "--episodes", "1"], ["collect", "--steps", "5", "-o", "set"]):
        main([*command, "last.ckpt", "--env", "my_envs:Mine-v0"])
        assert Path("imported").exists()
        forget_package()


def test_an_id_with_its_module_is_the_same_env():
    with_module, without = (
        EnvMaker(f"{module}rl_lightning/POMDP-v0").probe(3) for module in ("rl_lightning.envs:", "")
    )
    assert with_module[1:] == without[1:] and without.width == 3


@pytest.mark.parametrize(
    "kwargs",
    [
        {"env_id": "my_envs:Mine-v0"},
        {"env_id": "GymV26Environment-v0", "make_kwargs": {"env_id": "my_envs:Mine-v0"}},
        {"config": {"vehicles": ["my_envs.make"]}},
        {"callback": "os:mkdir"},
    ],
)
def test_stored_arguments_may_not_name_code(kwargs, forget_package):
    maker = maker_of_task({"env": "GymV26Environment-v0", "kwargs": kwargs}, None)
    for use in (lambda: maker.make(1), maker.drawing, maker.changed({"other": 1}).check):
        with pytest.raises(ValueError, match="may not choose code"):
            use()
    assert not Path("imported").exists()
    maker.changed(kwargs).check()


def test_ordinary_stored_text_passes():
    kwargs = {"device": "cuda:0", "file": "ant.xml", "url": "http://localhost:80", "env_id": "CartPole-v1"}
    maker_of_task({"env": "CartPole-v1", "kwargs": kwargs}, None).check()


@pytest.mark.parametrize(
    "path",
    [
        "os.mkdir",
        "subprocess.Popen",
        "torch.load",
        "numpy.save",
        "rl_lightning.collect",
        "tests.support.envs.os.mkdir",
    ],
)
def test_a_function_that_makes_no_env_is_refused_before_it_is_called(path):
    with pytest.raises(ValueError, match=r"neither an env class|not an importable"):
        fit(None, small_data(path, env_kwargs={"path": "marker"}))
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("path", "kwargs"),
    [
        ("my_envs.make", {}),
        ("gymnasium.envs.classic_control.CartPoleEnv", {}),
        ("gymnasium.make", {"id": "CartPole-v1"}),
        ("rl_lightning.envs.tasks.probes.blind_cart_pole", {}),
    ],
)
def test_env_classes_and_factories_are_taken_by_their_paths(path, kwargs, forget_package):
    assert EnvMaker(path, kwargs).probe(1).spec.action_space.n == 2


def test_secrets_are_not_stored_and_are_asked_for_by_name(monkeypatch):
    given = []
    entry = gymnasium.envs.registration.EnvSpec(
        "Remote-v0", lambda **kwargs: given.append(kwargs) or Counter()
    )
    monkeypatch.setitem(gymnasium.registry, "Remote-v0", entry)
    kwargs = {"api_key": "made-up-1", "server": {"port": 80, "url": "db://me:made-up-2@localhost/a"}}
    module = fit(
        None, small_data("Remote-v0", env_kwargs=kwargs), Snapshot(dirpath="."), Evaluation(episodes=1)
    )
    collect("set", module, env_kwargs=kwargs, steps=10)
    assert not any(b"made-up" in path.read_bytes() for path in Path().rglob("*") if path.is_file())
    with pytest.raises(ValueError, match=r"api_key and server\.url held a secret"):
        validated(load("last.ckpt"))
    assert validated(load("last.ckpt"), env_kwargs=kwargs | {"server": {"url": kwargs["server"]["url"]}}) == 5
    assert all(each == kwargs for each in given)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"apiKey": "s3"},
        {"HF_TOKEN": "s3"},
        {"aws_secret_access_key": "s3"},
        {"auth": ("me", "s3")},
        {"headers": {"Authorization": "Bearer s3"}},
        {"headers": [("X-Api-Key", "s3")]},
        {"servers": [{"db_password": "s3"}]},
        {"url": "http://localhost/a?b=1&access_token=s3"},
        {"dsn": "Server=localhost;Password=s3;"},
        {"command": ["simulator", "--password", "s3"]},
    ],
)
def test_secrets_are_found_in_their_usual_forms(kwargs):
    clean = redaction.redact(kwargs)
    assert "s3" not in str(clean) and redaction.find_missing(clean)


def test_a_tasks_own_words_are_no_secrets():
    kwargs = {
        "max_tokens": 9,
        "eos_token": "</s>",
        "secret": 7,
        "key": "image",
        "has_key": True,
        "token": None,
    }
    assert redaction.redact(kwargs) == kwargs


@pytest.mark.parametrize("section", ["data", "evaluation"])
@pytest.mark.parametrize(
    "settings",
    [
        "{env: os.mkdir, env_kwargs: {path: marker}}",
        "{env: {class_path: os.mkdir, init_args: {path: marker}}}",
    ],
)
def test_a_config_cannot_call_a_function_as_its_env(section, settings):
    Path("config.yaml").write_text(f"{section}: {settings}")
    with pytest.raises(SystemExit, match="env"):
        main(["fit", "--config", "config.yaml", "--data.total_steps", "1"])
    assert not Path("marker").exists()


def test_a_secret_that_was_assigned_is_not_stored():
    data = small_data(lambda token: Counter(), env_kwargs={"token": "made-up-1"})
    data.env_kwargs = {"token": "made-up-2"}
    fit(None, data, Snapshot(dirpath="."))
    assert b"made-up" not in Path("last.ckpt").read_bytes()


def test_secrets_are_taken_out_of_command_lines():
    words = ["--data.env_kwargs.token", "s3", "--data.env_kwargs={g: 1, password: s3}", "--data.env", "A-v0"]
    assert redaction.redact_arguments(words) == [
        *("--data.env_kwargs.token", "<secret>", "--data.env_kwargs={g: 1, password: <secret>}"),
        *("--data.env", "A-v0"),
    ]
