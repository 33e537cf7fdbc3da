"""A run knows its own files, saves when it is interrupted, and takes no code from a folder that it finds."""

import os
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.plugins import AsyncCheckpointIO

from rl_lightning import DQNModule, PPOModule, load, read_runs
from rl_lightning.callbacks import Evaluation, Snapshot
from rl_lightning.envs.tasks import Counter
from rl_lightning.experiments.run_folders.loggers import ProgressCSV
from rl_lightning.experiments.sweeps.attempts import prepare
from rl_lightning.experiments.sweeps.variants import Trial
from tests.support.cli import cli, last, rows
from tests.support.helpers import MemoryLogger, Send, fit, small_data, small_ppo, trainer

FIT = (
    "fit --model.n_epochs 1 --data.num_envs 2 --data.rollout_steps 16 --data.steps_per_epoch 32 "
    "--trainer.limit_val_batches 0 --trainer.accelerator cpu --trainer.enable_progress_bar false "
    "--seed_everything 1 --data.total_steps"
)
RUN = Path("runs/version_0")


def epochs(count, env="CartPole-v1", **settings):
    return small_data(env, total_steps=32 * count, steps_per_epoch=32, **settings)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def logged_steps(path):
    return [int(row["env_steps"]) for row in rows(path)]


def scores(*values, name="score"):
    remaining = iter(values)
    return LambdaCallback(on_train_epoch_end=lambda _, module: module.log(name, next(remaining)))


# Folders of snapshots.


@pytest.mark.parametrize("how", ["loaded", "resumed", "in memory", "loaded from there", "on another env"])
def test_fine_tuning_into_a_used_folder_keeps_all_that_was_there(how):
    def snapshot(folder):
        return Snapshot(dirpath=folder, mode="all+best", monitor="score")

    def dqn():
        return DQNModule(hidden_sizes=[4])

    first = fit(dqn(), epochs(1), Snapshot(dirpath="first"))
    fit(dqn(), epochs(2, seed=1), snapshot("used"), scores(9.0, 9.0))
    before = contents("used")
    module, path = {
        "loaded": (load("first/last.ckpt"), None),
        "resumed": (dqn(), "first/last.ckpt"),
        "in memory": (first, None),
        "loaded from there": (load("used/last.ckpt"), None),
        "on another env": (dqn(), "used/last.ckpt"),
    }[how]
    data = epochs(3, env_kwargs={"max_episode_steps": 7} if how == "on another env" else None)
    trainer(snapshot("used"), scores(1.0, 2.0)).fit(module, data, ckpt_path=path)
    assert contents("used/earlier-1") == before and load("used/best.ckpt").env_steps == 96


def test_two_runs_from_one_checkpoint_are_two_runs():
    fit(None, epochs(1), Snapshot(dirpath="base"))
    for gamma in (0.5, 0.6):
        trainer(Snapshot(dirpath="tuned")).fit(small_ppo(gamma=gamma), epochs(2), ckpt_path="base/last.ckpt")
    assert [load(f"tuned/{place}last.ckpt").gamma for place in ("earlier-1/", "")] == [0.5, 0.6]


def test_a_run_that_goes_on_moves_nothing():
    module = fit(None, epochs(1), Snapshot(dirpath="run"))
    fit(module, epochs(2), Snapshot(dirpath="run"))
    shutil.copy("run/last.ckpt", "copy.ckpt")
    for count, path in ((3, "copy.ckpt"), (4, "run/last.ckpt")):
        trainer(Snapshot(dirpath="run")).fit(small_ppo(), epochs(count), ckpt_path=path)
    assert os.listdir("run") == ["last.ckpt"] and load("run/last.ckpt").env_steps == 128


def test_a_live_runs_folder_is_refused_until_it_ends_however_it_does():
    def second_run(*_):
        with pytest.raises(ValueError, match=r"Another run is saving its snapshots to .*run"):
            fit(None, None, Snapshot(dirpath="run"))
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as kept:
        fit(None, None, Snapshot(dirpath="run"), LambdaCallback(on_train_batch_end=second_run))
    fit(None, None, Snapshot(dirpath="run"))
    assert kept.traceback and os.listdir("run") == ["last.ckpt"]
    with pytest.raises(ValueError, match="Two Snapshot callbacks"):
        fit(None, None, Snapshot(dirpath="run"), Snapshot(dirpath="./run", mode="all"))


def test_runs_whose_logger_has_one_folder_for_all_get_one_each():
    class Shared(MemoryLogger):
        name, save_dir = "project", "logs"

    for count, version in enumerate(("a1", "b2"), 1):
        (logger := Shared()).version = version
        fit(None, epochs(count), Snapshot(), logger=logger)
    assert [load(f"logs/project/{each}/snapshots/last.ckpt").env_steps for each in ("a1", "b2")] == [32, 64]


def test_asynchronous_checkpoints_leave_snapshots_whole(monkeypatch):
    monkeypatch.setattr(torch, "save", lambda *given, save=torch.save: time.sleep(0.05) or save(*given))
    fit(None, epochs(2), Snapshot(dirpath="run", mode="all"), plugins=[AsyncCheckpointIO()])
    assert [load(path).env_steps for path in sorted(Path("run").iterdir())] == [64, 32, 64]


# The best snapshot.


@pytest.mark.parametrize(("name", "step"), [("score", 96), ("val_loss", 64), ("my/TD_Loss", 64)])
@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_batch_end"])
def test_best_follows_what_the_module_logs(name, step, hook):
    def log(self, *_):
        value = {32: float("nan"), 64: 1.0, 96: 5.0, 128: 2.0}[self.env_steps]
        self.log(name, value, on_step=False, on_epoch=True, batch_size=1)

    module = small_ppo(type("Logging", (PPOModule,), {hook: log}))
    fit(module, epochs(4), Snapshot(dirpath="run", mode="best", monitor=name))
    assert PPOModule.load_from_checkpoint("run/best.ckpt").env_steps == step


@pytest.mark.parametrize("monitor", ["train/reward", "eval/retrun", "score"])
@pytest.mark.parametrize("length", [5, 1000])
def test_an_unknown_monitor_is_refused_and_costs_no_epoch(monitor, length):
    callbacks = (
        Snapshot(dirpath="run", mode="best", monitor=monitor),
        Evaluation(episodes=1, max_episode_steps=2),
    )
    with pytest.raises(ValueError, match=f"monitors '{monitor}', which has not been logged"):
        fit(None, epochs(2, Counter, env_kwargs={"length": length}), *callbacks)
    assert load("run/last.ckpt").env_steps == (32 if length == 5 or "eval" in monitor else 64)


def test_a_monitor_that_comes_late_is_waited_for():
    data = epochs(3, Counter, env_kwargs={"length": 20})
    fit(None, data, Snapshot(dirpath="a", mode="best", monitor="train/return"))
    fit(DQNModule(), epochs(3, warmup_steps=40), Snapshot(dirpath="b", mode="best", monitor="replay/ratio"))
    assert load("a/best.ckpt").env_steps > 32 and load("b/best.ckpt").env_steps > 32


# Failures and signals.


def test_an_epoch_is_saved_with_its_replay_though_its_evaluation_fails():
    class Broken(Counter):
        def step(self, action):
            raise ZeroDivisionError

    with pytest.raises(Exception, match=r"ZeroDivisionError|^$"):
        fit(DQNModule(), epochs(3, Counter), Evaluation(env=Broken, episodes=1), Snapshot(dirpath="run"))
    assert load("run/last.ckpt").env_steps == 32 and list(Path("run").glob("replay-*.npz"))


def test_a_snapshot_has_what_other_callbacks_did_at_the_epochs_end():
    change = LambdaCallback(on_train_epoch_end=lambda _, module: setattr(module, "gamma", 0.5))
    fit(None, epochs(1), Snapshot(dirpath="run", mode="all"), change)
    assert [load(path).gamma for path in Path("run").iterdir()] == [0.5, 0.5]


@pytest.mark.parametrize("at", [32, 96], ids=["midway", "in the last step"])
def test_ctrl_c_saves_and_then_interrupts(at):
    class Watch(Callback):
        def on_exception(self, trainer, module, exception):
            self.exception = exception

    run = trainer(watch := Watch(), Send(signal.SIGINT, at), Snapshot(dirpath="run"))
    with pytest.raises(SystemExit) as stop:
        run.fit(small_ppo(), small_data(total_steps=128))
    assert stop.value.code == 1 and isinstance(watch.exception, KeyboardInterrupt) and run.interrupted
    assert load("run/last.ckpt").env_steps == at + 32
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 1), (signal.SIGTERM, 143)])
@pytest.mark.parametrize("pause", [0, 0.15], ids=["an echo", "a second signal"])
def test_a_second_signal_ends_the_run_at_once(number, status, pause):
    def send_two(*_):
        signal.raise_signal(number)
        time.sleep(pause)
        signal.raise_signal(number)

    with pytest.raises(SystemExit) as stop:
        fit(None, None, LambdaCallback(on_train_batch_start=send_two), Snapshot(dirpath="run"))
    assert os.listdir("run") == ([] if pause else ["last.ckpt"]) and (not pause or stop.value.code == status)


def test_a_stop_leaves_another_runs_stock_checkpoint_alone():
    for at in (0, 32):
        with pytest.raises(SystemExit):
            callbacks = Send(signal.SIGTERM, at), ModelCheckpoint("shared")
            fit(None, small_data(total_steps=999), *callbacks, enable_checkpointing=True)
    assert [load(f"shared/{name}.ckpt").env_steps for name in ("last", "last-v1")] == [32, 64]


# The command line.


def test_resume_with_other_settings_is_another_run_and_each_finds_its_own(notices):
    for steps in (32, 64):
        for rate in (1e-3, 1e-5):
            cli(f"{FIT} {steps} --resume=true --model.learning_rate {rate}")
    assert [run.settings["model.learning_rate"] for run in read_runs("runs")] == [1e-3, 1e-5]
    assert [logged_steps(f"runs/version_{n}/progress.csv") for n in (0, 1)] == [[32, 64]] * 2
    assert sum("model.learning_rate=0.001, not 1e-05, so this is a new run" in each for each in notices) == 1
    before = contents(RUN)
    with pytest.raises(SystemExit, match=r"has model.gamma=0.99, not 0.5.*--ckpt_path"):
        cli(f"{FIT} 96 --resume --run_dir {RUN} --model.gamma 0.5")
    cli(f"{FIT} 32 --resume true --model.learning_rate 1e-3")
    for name in ("config.yaml", "progress.csv", "snapshots/last.ckpt"):
        assert (RUN / name).read_bytes() == before[Path(name)]
    with pytest.raises(SystemExit, match="type --resume --run_dir DIR"):
        cli(f"{FIT} 32 --resume {RUN}")


def test_runs_that_share_a_dirpath_resume_from_their_own_snapshots():
    for steps in (32, 64):
        for seed in (1, 2):
            cli(f"{FIT} {steps * seed} --resume --snapshot.dirpath shared --seed_everything {seed}")
    assert logged_steps(RUN / "progress.csv") == [32, 64]
    assert logged_steps("runs/version_1/progress.csv") == [32, 64, 96, 128]
    saved = [load(path) for path in [*sorted(Path("shared").glob("*/last.ckpt")), "shared/last.ckpt"]]
    assert [each.env_steps for each in saved] == [32, 64, 64, 128]
    assert saved[0].evaluation_seed == saved[2].evaluation_seed != saved[3].evaluation_seed


def test_ckpt_path_beside_resume_goes_back_and_what_is_undone_is_kept():
    cli(f"{FIT} 96 --snapshot.mode all")
    before = contents(RUN)
    Path(last(0)).write_bytes(b"damaged")
    cli(f"{FIT} 64 --resume --ckpt_path {RUN}/snapshots/step-000000032.ckpt")
    assert load(last(0)).env_steps == 64 and logged_steps(RUN / "progress.csv") == [32, 64]
    assert (RUN / "progress-attempt-1.csv").read_bytes() == before[Path("progress.csv")]
    assert sorted(os.listdir(RUN / "snapshots/earlier-1")) == [
        "last.ckpt",
        "step-000000064.ckpt",
        "step-000000096.ckpt",
    ]
    shutil.rmtree(RUN / "snapshots")
    cli(f"{FIT} 32 --resume")
    assert [logged_steps(RUN / f"progress{end}.csv") for end in ("", "-attempt-2")] == [[32], [32, 64]]


def test_a_run_that_starts_from_anothers_checkpoint_resumes_by_the_same_command():
    cli(f"{FIT} 32")
    shutil.move(RUN, "base")
    cli(f"{FIT} 96")
    before = contents(RUN)
    for steps in (64, 96):
        cli(f"{FIT} {steps} --resume --ckpt_path base/snapshots/last.ckpt")
    assert contents(RUN) == before and logged_steps("runs/version_1/progress.csv") == [64, 96]
    assert not list(Path("runs").rglob("*attempt*")) and len(os.listdir("runs")) == 2


@pytest.mark.parametrize("folder", [RUN / "snapshots", Path("shared")])
def test_a_folder_from_before_runs_were_marked_resumes(folder):
    def unmark():
        checkpoint = torch.load(folder / "last.ckpt", weights_only=True)
        del checkpoint["run"], checkpoint["snapshot_marks"]
        torch.save(checkpoint, folder / "last.ckpt")
        (RUN / "run.json").unlink()

    cli(f"{FIT} 32 --snapshot.dirpath {folder}")
    unmark()
    cli(f"{FIT} 64 --resume")
    assert os.listdir(folder) == ["last.ckpt"] and logged_steps(RUN / "progress.csv") == [32, 64]
    assert not list(RUN.glob("*attempt*"))
    if folder == Path("shared"):
        cli(f"{FIT} 32 --snapshot.dirpath other --seed_everything 2")
        os.replace("other/last.ckpt", "shared/last.ckpt")
        unmark()
        with pytest.raises(SystemExit, match="is not from the run in runs/version_0"):
            cli(f"{FIT} 96 --resume")


def test_a_log_is_not_replaced_by_what_is_logged_before_it_is_taken_up():
    ProgressCSV(Path()).log_metrics({"a": 1}, 1)
    ProgressCSV(Path()).log_metrics({"b": 2}, 2)
    assert logged_steps("progress.csv") == [1, 2]


PPO = "rl_lightning.PPOModule"


@pytest.mark.parametrize(
    "config",
    [
        {"data": {"env": "planted.Thing"}},
        {"data": {"env": "planted:Thing-v0"}},
        {"data": {"env_kwargs": {"env_id": "planted:Thing-v0"}}},
        {"data": {"env_kwargs": {"a": {"class_path": "planted.Thing"}}}},
        {"data": "part"},
        {"evaluation": {"env": "planted.Thing"}},
        {"model": {"class_path": "planted.Thing"}},
        {"model": {"class_path": PPO, "init_args": {"learning_rate": "planted.Thing"}}},
        {"model": {"class_path": PPO, "init_args": {"encoder": "planted.Thing"}}},
        {"model": {"class_path": PPO, "init_args": {"optimizer": "planted.ckpt"}}},
        {"model": {"class_path": PPO, "init_args": {"addons": [{"class_path": "planted.Thing"}]}}},
        {"trainer": {"callbacks": ["planted.Thing"]}},
        {"trainer": {"callbacks+": "part"}},
        {"trainer": {"logger": "{class_path: planted.Thing}"}},
        {"trainer": {"profiler": "part"}},
    ],
    ids=str,
)
def test_a_config_that_resume_finds_imports_nothing(config, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("planted.py").write_text("class Thing: ...")
    Path("part").write_text("class_path: planted.Thing")
    RUN.mkdir(parents=True)
    (RUN / "config.yaml").write_text(yaml.safe_dump({"trainer": {}} | config))
    with pytest.raises(SystemExit, match=r"may name code to run.*--config|not a run's config"):
        cli("fit --resume --data.total_steps 1")
    assert "planted" not in sys.modules


def test_code_that_the_command_names_resumes():
    own = "--data.env tests.support.envs.Masked --model.encoder tests.support.helpers.NormEncoder"
    own += " --model.learning_rate linear:1e-3:0 --model.addons+=tests.support.helpers.Scaled"
    cli(f"{FIT} 32 --resume {own}")
    cli(f"{FIT} 64 --resume {own}")
    cli(f"fit --resume --config {RUN}/config.yaml --data.total_steps 96")
    assert logged_steps(RUN / "progress.csv") == [32, 64, 96] and os.listdir("runs") == [RUN.name]


def remote(api_key):
    return Counter()


@pytest.mark.skipif(os.name != "posix", reason="reads permissions")
def test_files_that_hold_a_secret_are_for_their_owner_alone(monkeypatch):
    line = f"--resume --data.env {__name__}.remote --data.env_kwargs '{{api_key: made-up-123}}'"
    former = os.umask(0o022)
    try:
        cli(f"{FIT} 32 --run_dir plain --data.env FrozenLake-v1 --data.env_kwargs '{{map_name: 8x8}}'")
        monkeypatch.setattr(sys, "argv", ["rl-lightning", *shlex.split(line)])
        cli(f"{FIT} 32 {line}")
        cli(f"{FIT} 64 {line}")
        prepare(Trial("a", Path("swept"), {}, {"data": {"env_kwargs": {"api_key": "made-up-123"}}}), None)
    finally:
        os.umask(former)
    holders = [path for path, content in contents(".").items() if b"made-up-123" in content]
    names = {"config.yaml", "config-until-000000032.yaml", "sweep.json", ".asked.yaml"}
    assert {path.name for path in holders} == names
    assert {path.stat().st_mode & 0o777 for path in holders} == {0o600}
    assert Path("plain/config.yaml").stat().st_mode & 0o777 == 0o644
