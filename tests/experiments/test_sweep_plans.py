"""What a sweep would run, and where. No run is started here."""

import time
from pathlib import Path

import numpy as np
import pytest

from rl_lightning import SACModule, sweep
from rl_lightning.core import configs
from rl_lightning.experiments.sweeps import slots
from rl_lightning.experiments.sweeps.request import Request
from rl_lightning.experiments.sweeps.variants import Variants
from tests.support.cli import cli
from tests.support.envs import Masked


def trials(**keys):
    return Variants(Request(None, keys)).trials()


def test_a_grid_times_values_that_move_together_times_seeds():
    found = trials(
        preset="ppo-cartpole",
        settings={"model": {"n_epochs": 3}, "data.env_kwargs.a": 1},
        grid={"model": {"gamma": np.array([0.9, 0.5])}},
        together={"data.num_envs": [2, 4], "model.hidden_sizes": [[8], [8, 4]]},
        seeds=[7, 3],
    )
    assert [trial.name for trial in found] == [
        f"gamma={gamma},{pair}/seed={seed}"
        for gamma in (0.9, 0.5)
        for pair in ("num_envs=2,hidden_sizes=8", "num_envs=4,hidden_sizes=8+4")
        for seed in (7, 3)
    ]
    expected = {
        "model": "rl_lightning.PPOModule",
        "model.gamma": 0.5,
        "model.n_epochs": 3,
        "model.batch_size": 256,
    }
    expected |= {
        "model.hidden_sizes": [8, 4],
        "data.num_envs": 4,
        "data.env_kwargs.a": 1,
        "seed_everything": 3,
    }
    assert configs.flatten(found[-1].config).items() >= expected.items()


def test_classes_presets_and_a_config_beside_the_file():
    (trial,) = trials(grid={"model": [SACModule], "data.env": [Masked]})
    assert trial.name == "model=SAC,env=tests.support.envs.Masked/seed=0"
    assert trial.config["model"] == {"class_path": "rl_lightning.SACModule"}
    Path("plans").mkdir()
    Path("plans/base.yaml").write_text("seed_everything: 5\ndata: {seed: 5, total_steps: 7}")
    Path("plans/mine.yaml").write_text("config: base.yaml\ngrid: {preset: [sac-pendulum, dqn-cartpole]}")
    _, dqn = Variants(Request("plans/mine.yaml", {})).trials()
    assert dqn.folder == Path("runs/mine/preset=dqn-cartpole/seed=0")
    assert (dqn.config["seed_everything"], dqn.config["data"]["seed"], dqn.config["data"]["total_steps"]) == (
        0,
        None,
        7,
    )


def test_every_value_gets_a_folder_of_its_own_inside_the_sweeps():
    values = [
        "a/b",
        "a%2Fb",
        "../..",
        "A",
        "a",
        "1",
        1,
        "$HOME 'x' \"y\"",
        "é" * 300,
        "é" * 301,
        "a\nb",
        "a,b=c",
        "",
    ]
    found = trials(grid={"data.env_kwargs.name": values})
    assert len({trial.name.casefold() for trial in found}) == len(values)
    for trial, value in zip(found, values, strict=True):
        trial.folder.mkdir(parents=True)
        assert trial.folder.resolve().parents[1] == Path("runs/sweep").resolve()
        assert trial.config["data"]["env_kwargs"]["name"] == value


@pytest.mark.parametrize(
    ("keys", "gpus", "expected"),
    [
        ({}, 0, ["CPU 0,4", "CPU 1,5", "CPU 2,6", "CPU 3,7"]),
        ({"seeds": 2}, 0, ["CPU 0,1,4,5", "CPU 2,3,6,7"]),
        ({"slots": 8}, 0, [f"CPU {cpu}" for cpu in (0, 4, 1, 5, 2, 6, 3, 7)]),
        ({"cpus_per_run": 3}, 0, ["CPU 0,1,4", "CPU 2,3,6"]),
        ({}, 2, ["CPU 0,1,4,5, GPU 5", "CPU 2,3,6,7, GPU 6"]),
        ({"runs_per_gpu": 2}, 2, ["CPU 0,4, GPU 5", "CPU 1,5, GPU 6", "CPU 2,6, GPU 5", "CPU 3,7, GPU 6"]),
        ({"gpus_per_run": 2}, 3, ["CPU 0,1,2,3,4,5,6,7, GPU 5,6"]),
        ({"gpus_per_run": 0, "slots": 2}, 2, ["CPU 0,1,4,5", "CPU 2,3,6,7"]),
        ({"affinity": "4cpu_2cpr"}, 0, ["0slt_4cpu_2cpr", "1slt_4cpu_2cpr"]),
        ({"affinity": "4cpu_2gpu_2cxg"}, 2, [f"{slot}slt_4cpu_2gpu_2cxg" for slot in range(4)]),
        ({"slots": 9}, 0, "no room for 9 slots: this job has 8 CPUs"),
        ({"slots": 3}, 2, "no room for 3 slots: this job has 2 GPUs"),
        ({"gpus_per_run": 1}, 0, "this job has 0 GPUs"),
        ({"affinity": "0slt_4cpu"}, 0, "Leave out slt"),
        ({"affinity": "9cpu"}, 0, "needs 9 cores"),
    ],
)
def test_slots_on_four_cores_of_two_hyperthreads(keys, gpus, expected, fake_cpus, monkeypatch):
    machine = fake_cpus(range(8), lambda cpu: (0, cpu % 4))
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6,7")
    request = Request(None, {"preset": "ppo-cartpole", "seeds": 20} | keys)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            slots.local_slots(request, machine, len(request.seeds), True)
    else:
        assert list(map(str, slots.local_slots(request, machine, len(request.seeds), True))) == expected


def test_slots_keep_within_a_quota(fake_cpus):
    machine = fake_cpus(range(8))._replace(quotas={"job": 2.5})
    found = slots.local_slots(Request(None, {"preset": "ppo-cartpole"}), machine, 9, False)
    assert [slot.threads for slot in found] == [1, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "says nothing of what to train"),
        ("preset: ppo-cartpol", "Did you mean 'ppo-cartpole'"),
        ("gird: {model.gamma: [1]}", "Did you mean 'grid'"),
        ("model.gamma: 1", "belongs under settings"),
        ("grid: {model.gama: [1]}", "With gama=1: PPOModule has no setting 'gama'. Did you mean 'gamma'"),
        ("grid: {gamma: [1]}", "Did you mean 'model.gamma'"),
        ("grid: {model: [PPOModule, SACModul]}", "Did you mean 'SACModule'"),
        ("grid: {model: [PPOModule, SACModule], model.n_epochs: [1]}", "SACModule has no setting 'n_epochs'"),
        ("grid: {model.gamma: 0.9}", "needs a list"),
        ("grid: {model.gamma: []}", "needs a list"),
        ("grid: {model.gamma: [1e-3, 0.001]}", "0.001 twice"),
        ("grid: {model.gamma: [1], model: {init_args: {gamma: [0]}}}", "varies model.gamma twice"),
        (
            "together: {model.gamma: [1], model.n_epochs: [1, 2]}",
            "model.gamma has 1 and model.n_epochs has 2",
        ),
        ("settings: {data.seed: 1}", "sets each run's seed itself"),
        ("settings: {snapshot.dirpath: here}", "one dirpath"),
        ("{preset: ppo-cartpole, seeds: [1, 1]}", "seeds has 1 twice"),
        ("{preset: ppo-cartpole, seeds: 0}", "at least 1"),
        ("{preset: ppo-cartpole, slots: 1e5}", "no room for 100000 slots"),
        ("{preset: ppo-cartpole, affinity: 1cpu, ray: true}", "Leave out ray"),
        ("{preset: ppo-cartpole, version: 2}", "Upgrade rl_lightning"),
    ],
)
def test_a_mistake_is_refused_before_any_run(content, message):
    Path("sweep.yaml").write_text(content)
    with pytest.raises(SystemExit, match=message):
        cli("sweep sweep.yaml")
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    "keys", [{"seeds": 1e12}, {"seeds": range(10**12)}, {"grid": {f"model.a{n}": [0, 1] for n in range(80)}}]
)
def test_a_runaway_sweep_is_refused_at_once(keys):
    started = time.process_time()
    with pytest.raises(ValueError, match="the most is 100,000"):
        sweep(preset="ppo-cartpole", **keys)
    assert time.process_time() - started < 1


def test_what_another_process_cannot_have_is_refused():
    with pytest.raises(ValueError, match="cannot import"):
        sweep(settings={"data.env": lambda: Masked()})
    with pytest.raises(TypeError, match="plain values"):
        sweep(settings={"data.env": Masked()})


def test_a_folder_that_no_sweep_made_is_left_alone():
    Path("runs/sweep/seed=0").mkdir(parents=True)
    Path("runs/sweep/seed=0/config.yaml").write_text("mine")
    with pytest.raises(ValueError, match="no sweep made"):
        sweep(preset="ppo-cartpole")
    assert Path("runs/sweep/seed=0/config.yaml").read_text() == "mine"


def test_each_run_gets_the_encoder_of_its_seed():
    found = trials(preset="ppo-dot", settings={"model.encoder": "runs/atc/seed={seed}"}, seeds=[3, 4])
    encoders = [trial.config["model"]["init_args"]["encoder"] for trial in found]
    assert encoders == ["runs/atc/seed=3", "runs/atc/seed=4"]
