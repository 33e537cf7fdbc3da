"""Real signals and a disk with no room, and the one command that goes on afterwards."""

import gc
import os
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import psutil
import pytest
import yaml
from pytorch_lightning import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rl_lightning import DQNModule, load
from rl_lightning.callbacks import Evaluation, Snapshot
from rl_lightning.core.files import holding
from tests.support import shortcuts
from tests.support.cli import cli, last, rows
from tests.support.helpers import (
    MemoryLogger,
    Send,
    eventually,
    fit,
    is_running,
    small_data,
    small_ppo,
    trainer,
    write_script,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sends signals")

COMMAND = (
    "fit --resume --model DQNModule --model.compiled false --model.hidden_sizes [8] --data.replay_ratio 1 "
    "--data.steps_per_epoch 512 --snapshot.replay true --evaluation.episodes 1 --trainer.accelerator cpu "
    "--trainer.log_every_n_steps 1"
)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_stop_signal_saves_at_the_steps_end_and_the_epoch_goes_on_later(number, notices):
    def run(*callbacks, **arguments):
        data = small_data(total_steps=None, steps_per_epoch=128)
        callbacks = *callbacks, Evaluation(episodes=1), Snapshot(dirpath="run")
        trainer(*callbacks, logger=logger, max_epochs=2).fit(small_ppo(), data, **arguments)

    logger, handler = MemoryLogger(), signal.getsignal(number)
    with pytest.raises(SystemExit) as stop:
        run(Send(number, at=160))
    assert stop.value.code == 0 and load("run/last.ckpt").env_steps == 192
    assert signal.getsignal(number) == handler and f"{number.name} at env step 192" in notices[-1]
    run(ckpt_path="run/last.ckpt")
    assert list(logger.series("train/updates")) == [128, 192, 256]
    assert list(logger.series("eval/return")) == [128, 256]


def test_with_no_snapshot_lightnings_checkpoints_get_one_and_the_users_handler_is_called():
    def handler(*_):
        seen.append(load("checkpoints/last.ckpt").env_steps)

    seen, former = [], signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(SystemExit):
            fit(None, None, Send(signal.SIGTERM, at=0), enable_checkpointing=True)
    finally:
        signal.signal(signal.SIGTERM, former)
    assert seen == [32]


def test_slurms_warning_saves_and_requeues_and_the_job_resumes_with_its_replay(
    monkeypatch, tmp_path, notices
):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    (tmp_path / "scontrol").chmod(0o755)
    job = {
        "NTASKS": 1,
        "NTASKS_PER_NODE": 1,
        "JOB_ID": 77,
        "JOB_NAME": "job",
        "PROCID": 0,
        "LOCALID": 0,
        "NODEID": 0,
    }
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def run():
        data = small_data(total_steps=512, replay_ratio=1)
        return fit(DQNModule(), data, Snapshot(dirpath="run", replay=True), Send(signal.SIGUSR1, at=0))

    with pytest.raises(SystemExit):
        run()
    assert Path("requeued").read_text() == "requeue 77\n" and load("run/last.ckpt").env_steps == 256
    assert run().updates == (512 - 100) // 32 and not any("empty" in notice for notice in notices)


def start(command):
    return subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True)


def end_by(number, process, is_due):
    """Signals the whole group, and returns what was printed once every process has gone."""
    try:
        assert eventually(lambda: is_due() or process.poll() is not None, 150) and process.poll() is None
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        errors = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert family and eventually(lambda: not any(map(is_running, family)), 20)
    return errors


def test_one_command_starts_is_terminated_resumes_and_logs_no_step_twice(monkeypatch):
    arguments = f"{COMMAND} --data.total_steps 1e7 --trainer.callbacks+=AsyncThrottle --trainer.devices 2"
    process = start([sys.executable, "-m", "rl_lightning", *arguments.split()])
    errors = end_by(signal.SIGTERM, process, Path(last(0)).exists)
    step = load(last(0)).env_steps
    assert process.returncode == 0 and "Traceback" not in errors and f"SIGTERM at env step {step:,}" in errors
    assert errors.count("Asynchronous parallel sampler") == 2 and "Rank 1" in errors
    assert int(rows("runs/version_0/progress.csv")[-1]["env_steps"]) == step

    shortcuts.fork_programs(monkeypatch)
    command = [sys.executable, "-m", "rl_lightning", *arguments.replace("1e7", str(step + 1000)).split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "empty" not in done.stderr, done.stderr
    module, steps = load(last(0)), [int(row["env_steps"]) for row in rows("runs/version_0/progress.csv")]
    assert steps == sorted(set(steps)) and steps[0] <= 512 and steps[-1] == module.env_steps >= step + 1000
    assert module.updates == (module.env_steps - 100) // (2 * 32)
    assert len(yaml.safe_load(Path("runs/version_0/config.yaml").read_text())["trainer"]["callbacks"]) == 1
    assert len(list(Path("runs").glob("*/snapshots/*.*"))) == 3


@pytest.mark.usefixtures("forked")
def test_forked_ranks_save_when_their_whole_group_is_terminated():
    command = write_script("""
        import pathlib
        from pytorch_lightning.callbacks import LambdaCallback
        from rl_lightning.callbacks import Snapshot
        from tests.support.helpers import fit, small_data

        running = LambdaCallback(on_train_batch_end=lambda *_: pathlib.Path("running").touch())
        data = small_data(total_steps=1e9, steps_per_epoch=1e9, sampler="serial")
        fit(None, data, running, Snapshot(dirpath="run"), strategy="ddp_notebook", devices=2)
    """)
    errors = end_by(signal.SIGTERM, start(command), Path("running").exists)
    assert load("run/last.ckpt").env_steps >= 64 and "Traceback" not in errors


@pytest.mark.usefixtures("forked")
def test_a_kill_in_mid_write_leaves_the_snapshot_before_it_and_the_log_is_wound_back():
    command = write_script(f"""
        import os, pathlib, torch
        from rl_lightning.experiments.cli import main

        def save(checkpoint, file, whole=torch.save):
            whole(checkpoint, file)
            if checkpoint["state_dict"]["_extra_state"]["env_steps"] == 1024:
                file.truncate(1000)
                pathlib.Path("writing").touch()
                os.system("sleep 100")

        torch.save = save
        main("{COMMAND} --data.total_steps 1536".split())
    """)
    end_by(signal.SIGKILL, start(command), lambda: Path("writing").exists() and not time.sleep(0.5))
    assert load(last(0)).env_steps == 512 and len(list(Path(last(0)).parent.iterdir())) == 5
    with open("runs/version_0/progress.csv", "a") as file:
        file.write("12")
    cli(f"{COMMAND} --data.total_steps 1536")
    steps = list(range(256, 1537, 256))
    assert [int(row["env_steps"]) for row in rows("runs/version_0/progress.csv")] == steps
    assert [event.step for event in EventAccumulator("runs/version_0").Reload().Scalars("train/updates")][
        -4:
    ] == steps[-4:]
    assert load(last(0)).updates == (1536 - 100) // 32 and len(list(Path(last(0)).parent.iterdir())) == 3


def test_a_sigterm_as_training_starts_is_saved_too():
    class Early(Callback):
        def on_train_start(self, trainer, module):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        fit(None, None, Early(), Snapshot(dirpath="run"))
    assert load("run/last.ckpt").env_steps == 32


def test_resume_finds_its_own_run_and_takes_or_refuses_changed_settings():
    short = "fit --resume --evaluation.episodes 1 --trainer.accelerator cpu"
    short += " --data.rollout_steps 5 --data.total_steps"
    cli(f"{short} 40 --preset a2c-cartpole --seed_everything 1")
    cli(f"{short} 40 --preset a2c-cartpole --seed_everything 2")
    cli(f"{short} 120 --preset a2c-cartpole --seed_everything 1")
    cli(f"{short} 80")
    assert [load(last(version)).env_steps for version in (0, 1)] == [120, 80]
    assert "total_steps: 40\n" in Path("runs/version_0/config-until-000000040.yaml").read_text()
    log = rows("runs/version_1/progress.csv")
    for flags, message in [
        ("--model.hidden_sizes [3] --run_dir runs/version_1", "hidden_sizes"),
        ("--snapshot.mode none", "needs snapshots"),
    ]:
        with pytest.raises(SystemExit, match=message):
            cli(f"{short} 160 {flags}")
    with holding(Path("runs/version_1"), ""), pytest.raises(SystemExit, match="still under way"):
        cli(f"{short} 160")
    assert rows("runs/version_1/progress.csv") == log and len(list(Path("runs").iterdir())) == 2


@pytest.mark.parametrize("replay", [False, True])
def test_no_room_is_a_clear_error_and_keeps_the_last_snapshot(replay):
    import resource

    class Fill(Callback):
        def on_train_epoch_start(self, trainer, module):
            if module.env_steps:
                resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(
            OSError, match=f"no room to write .*{'npz' if replay else 'last.ckpt'}.*free some space"
        ):
            fit(DQNModule(), small_data(steps_per_epoch=32), Fill(), Snapshot(dirpath="run", replay=replay))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load("run/last.ckpt").env_steps == 32 and len(list(Path("run").iterdir())) == 1 + 2 * replay


def test_a_finished_run_leaves_no_signal_handler_and_so_is_not_kept_alive():
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)]
    module = weakref.ref(fit())
    gc.collect()
    assert [
        signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
    ] == handlers
    assert module() is None
