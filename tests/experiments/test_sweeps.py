"""Sweeps with real runs and real signals."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rl_lightning import load, read_runs, sweep
from rl_lightning.core import configs
from tests.support.cli import cli, rows
from tests.support.envs import Reporting
from tests.support.extras import needs_ray
from tests.support.helpers import eventually, is_a_library_helper, is_running

SETTINGS = {
    "model": "A2CModule",
    "model.compiled": False,
    "data": {
        "env": "tests.support.envs.Reporting",
        "num_envs": 1,
        "rollout_steps": 25,
        "total_steps": 1000,
        "steps_per_epoch": 250,
    },
    "evaluation.episodes": 1,
    "trainer.accelerator": "cpu",
}
needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")


def start(**keys):
    Path("sweep.yaml").write_text(configs.dump({"settings": SETTINGS} | keys))
    command = [sys.executable, "-m", "rl_lightning", "sweep", "sweep.yaml"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def training():
    statuses = [json.loads(path.read_text()) for path in Path().glob("runs/**/status.json")]
    return sum(each["state"] == "running" and each["env_steps"] > 0 for each in statuses)


def seen():
    return [json.loads(path.read_text()) for path in Path("seen").iterdir()]


def processes_here():
    """Whatever a sweep of this test has started, even if it has been orphaned."""
    return [
        each
        for each in psutil.process_iter(["cwd"])
        if each.info["cwd"] == os.getcwd() and each.pid != os.getpid() and is_running(each)
        if not is_a_library_helper(each)
    ]


@needs_two_cpus
@pytest.mark.usefixtures("forked")
def test_a_sweep_is_interrupted_run_again_and_plotted(capsys):
    Path("slow").touch()
    process = start(grid={"data.env_kwargs.pay": [1, 2]}, seeds=2, slots=2)
    assert eventually(lambda: training() == 2, 120)
    first, second = (set(each["cpus"]) for each in seen())
    assert not first & second
    with pytest.raises(SystemExit, match="Another sweep is under way"):
        cli("sweep sweep.yaml")
    process.send_signal(signal.SIGINT)
    assert "Run it again" in process.communicate()[0] and process.returncode == 130 and not processes_here()
    stopped = read_runs("runs/sweep")
    steps = [load(run.path / "snapshots/last.ckpt").env_steps for run in stopped]
    assert [run.state for run in stopped] == ["stopped"] * 2 and all(0 < each < 1000 for each in steps)

    Path("slow").unlink()
    cli("sweep sweep.yaml")
    assert "[4/4] finished" in capsys.readouterr().err and not processes_here()
    runs = read_runs("runs/sweep")
    assert [run.path for run in runs] == [
        Path(f"runs/sweep/pay={pay}/seed={n}") for pay in (1, 2) for n in range(2)
    ]
    assert f"goes on from env step {steps[0]}" in (runs[0].path / "output.log").read_text()
    for run in runs:
        logged = [int(row["env_steps"]) for row in rows(run.path / "progress.csv")]
        assert logged == sorted(set(logged)) and logged[-1] == 1000
    assert len({load(run.path / "snapshots/last.ckpt").evaluation_seed for run in runs}) == 2
    cli("plot runs/sweep --table scores.csv")
    scores = [(row["group"], row["runs"], row["score"]) for row in rows("scores.csv")]
    assert scores == [("pay=1", "2", "5.0"), ("pay=2", "2", "10.0")] and Path("curves.png").exists()

    cli("sweep sweep.yaml")
    assert "4 of 4 runs are finished" in capsys.readouterr().err and len(seen()) == 6
    with pytest.raises(ValueError, match=r"trained with model.gamma=its default, .* asks for 0.5"):
        sweep("sweep.yaml", settings=SETTINGS | {"model.gamma": 0.5})
    longer = {
        "settings": SETTINGS | {"data.total_steps": 1100},
        "grid": {"data.env_kwargs.pay": [1]},
        "seeds": 1,
    }
    assert sweep("sweep.yaml", **longer)[0].curve().steps[-2:].tolist() == [1000, 1100]


@pytest.mark.usefixtures("forked")
def test_a_failed_run_is_reported_and_the_others_go_on_with_their_text_as_it_was():
    text = "a b/'c' \"d\" $(touch made) ${HOME}; 1e3"
    settings = SETTINGS | {"data.env": Reporting, "data.env_kwargs.strays": True}
    with pytest.raises(RuntimeError, match=r"1 of 2 runs failed(.|\n)*text=fail/seed=0: KeyError: .*broke"):
        sweep(settings=settings, grid={"data.env_kwargs.text": ["fail", text]})
    assert [each["text"] for each in seen()] == [text] and not Path("made").exists() and not processes_here()
    assert [(row.group, row.incomplete) for row in read_runs().table()] == [
        (f"text={text}", ""),
        ("text=fail", "1 failed"),
    ]


@pytest.mark.usefixtures("forked")
def test_the_runs_of_a_killed_sweep_save_and_end():
    Path("slow").touch()
    process = start(settings=SETTINGS | {"data.num_workers": 1}, affinity="1cpu_0hto")
    assert eventually(training, 120)
    process.kill()
    process.communicate()
    assert eventually(lambda: not processes_here())
    (run,) = read_runs("runs")
    assert run.state == "stopped" and load(run.path / "snapshots/last.ckpt").env_steps > 0
    assert run.settings["data.affinity"] == "0slt_1cpu_0hto"


@needs_ray
def test_on_ray_a_sweep_stops_and_goes_on():
    """Its runs are new interpreters, as those of any sweep are outside the tests."""
    Path("slow").touch()
    process = start(ray=True, slots=1)
    assert eventually(training, 120)
    process.terminate()
    assert "on Ray" in process.communicate()[0] and process.returncode == 143
    assert read_runs("runs")[0].state == "stopped" and eventually(lambda: not processes_here())
    Path("slow").unlink()
    process = start(ray=True)
    assert "[1/1] finished" in process.communicate()[0] and process.returncode == 0
    assert all(len(each["cpus"]) == 1 for each in seen()) and eventually(lambda: not processes_here())
