"""Programs written against a release keep working, and what was stored with one opens."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from rl_lightning import SamplerDataModule, load
from tests.promises.formats import contents
from tests.promises.interface import interface, recorded
from tests.support.cli import cli, last
from tests.support.datasets import read
from tests.support.helpers import KeepReplay, trainer
from tests.support.modules import MODULES

V1 = Path(__file__).parents[1] / "promises/v1"
EXPECTED = {
    f"{path.parent.name}/{name}": contents
    for path in sorted(V1.parent.glob("v*/expected.json"))
    for name, contents in json.loads(path.read_text()).items()
}


def test_the_interface_has_lost_nothing_and_all_of_it_is_recorded():
    now, promised = (
        {(name, entry) for name in each for entry in ["", *each[name]]} for each in (interface(), recorded())
    )
    assert not promised - now
    assert not now - promised, "Run `python -m tests.promises.interface`."


@pytest.mark.parametrize("name", EXPECTED)
def test_a_checkpoint_opens_whole_and_resumes(name):
    if name.endswith("game"):
        pytest.importorskip("pettingzoo")
    path = V1.parent / f"{name}.ckpt"
    module, expected = load(path), EXPECTED[name]
    found = contents(module)
    assert found["counts"] == expected["counts"] and found["total"] == pytest.approx(expected["total"])
    for action, wanted in zip(found["actions"], expected["actions"], strict=True):
        assert action == pytest.approx(wanted, abs=1e-4)
    replay = {"warmup_steps": 16, "replay_ratio": 2} if module.data_needs().replay else {}
    data = SamplerDataModule(num_envs=2, rollout_steps=4, total_steps=128, **replay)
    trainer().fit(module, data, ckpt_path=path)
    assert module.updates > expected["counts"][1]


def test_a_run_that_took_on_earlier_settings_also_gets_those_of_its_own_version():
    checkpoint = torch.load(V1.parent / "v4/BiGANModule.ckpt", weights_only=True)
    checkpoint["state_dict"]["_extra_state"]["earlier_settings"] = [{"input_noise": 0.25}, {}]
    torch.save(checkpoint, "resumed.ckpt")
    module = load("resumed.ckpt")
    assert (module.standardize, module.input_noise) == (False, 0.25)


def test_every_module_has_a_sample():
    assert set(MODULES) <= {path.stem for path in V1.parent.glob("*/*.ckpt")}


def test_pearls_replay_from_before_it_marked_the_steps_of_adapting_opens():
    shutil.copytree(V1.parent / "v1-pearl", "run")
    data = SamplerDataModule(num_envs=2, rollout_steps=4, total_steps=56, warmup_steps=16, replay_ratio=2)
    trainer(keep := KeepReplay()).fit(module := load("run/last.ckpt"), data, ckpt_path="run/last.ckpt")
    assert len(keep.replay) == 56 and module.updates == 10


@pytest.mark.parametrize("version", ["v1", "v4"])
def test_saved_replay_opens_as_replay_and_as_data(version):
    shutil.copytree(V1.parent / version / "replay", "run")
    data = SamplerDataModule(num_envs=2, rollout_steps=4, total_steps=104)
    trainer(keep := KeepReplay()).fit(load("run/last.ckpt"), data, ckpt_path="run/last.ckpt")
    assert len(keep.replay) == 104
    assert read("run")["observation"].tolist() == [[7, step // 5, step % 5] for step in range(48)] * 2


def test_a_data_set_opens():
    steps = read(V1 / "data-set")
    assert steps["next_observation"].tolist() == [[7, step // 5, step % 5 + 1] for step in range(10)]


def test_a_config_runs():
    cli(f"fit --config {V1 / 'config.yaml'} --trainer.accelerator cpu")
    module = load(last(0))
    assert (type(module).__name__, module.hidden_sizes, module.env_steps, module.updates) == (
        "SACModule",
        (4,),
        104,
        4,
    )
