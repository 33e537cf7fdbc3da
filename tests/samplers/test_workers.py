"""Worker processes in sickness and in health."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import psutil
import pytest
import torch
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from pytorch_lightning import Callback

from rl_lightning import PPOModule, SamplerDataModule, load
from rl_lightning.callbacks import Snapshot
from rl_lightning.envs.tasks import Counter
from rl_lightning.samplers.process import WorkerError
from tests.support.envs import Faulty
from tests.support.helpers import (
    MemoryLogger,
    collect,
    eventually,
    fit,
    is_a_library_helper,
    is_running,
    leftovers,
    planned,
    run_script,
    small_data,
    small_ppo,
    workers,
    write_script,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and pins processes")


@pytest.mark.fresh_workers
def test_workers_are_pinned_single_threaded_and_light_and_leave_the_parent_as_it_was(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")

    class Introspective(Counter):
        def step(self, action):
            info = {
                f"cpus {psutil.Process().cpu_affinity()}": 1,
                "threads": max(torch.get_num_threads(), psutil.Process().num_threads()),
                "heavy": any(
                    name in sys.modules for name in ("pytorch_lightning", "tensordict", "torch._dynamo")
                ),
            }
            return *super().step(action)[:4], info

    logger, allowed = MemoryLogger(), psutil.Process().cpu_affinity()
    threads = torch.get_num_threads()
    fit(
        small_ppo(compiled=True),
        small_data(Introspective, num_workers=1, affinity=allowed[-1:]),
        logger=logger,
    )
    row = logger.rows[0][1]
    assert [name for name in row if name.startswith("info/cpus")] == [f"info/cpus {allowed[-1:]}"]
    assert (row["info/threads"], row["info/heavy"]) == (1, 0)
    assert (psutil.Process().cpu_affinity(), torch.get_num_threads()) == (allowed, threads)
    assert not leftovers()


def test_with_no_affinity_call_workers_run_unpinned(monkeypatch):
    allowed = os.sched_getaffinity(0)

    class Look(Callback):
        def on_train_batch_end(self, *_):
            self.sets = [os.sched_getaffinity(child.pid) for child in workers()]

    monkeypatch.delattr(psutil.Process, "cpu_affinity")
    fit(None, small_data(num_workers=1), look := Look())
    assert look.sets == [allowed]


@pytest.mark.parametrize(
    ("env", "settings", "expected"),
    [
        ("CartPole-v1", {}, 0),
        ("CartPole-v1", {"total_steps": 1e6}, 4),
        ("Hopper-v5", {}, 4),
        ("Hopper-v5", {"num_envs": 3}, 3),
        ("Hopper-v5", {"total_steps": 1000}, 0),
        ("Hopper-v5", {"sampler": "serial"}, 0),
        ("CartPole-v1", {"sampler": "parallel"}, 4),
        ("CartPole-v1", {"sampler": "batched"}, 4),
        ("CartPole-v1", {"sampler": "alternating"}, 6),
    ],
)
def test_the_choice_of_workers(env, settings, expected, fake_cpus):
    fake_cpus([0, 1, 2, 3])
    assert planned(PPOModule(compiled=False), SamplerDataModule(env, **settings)).workers == expected


@pytest.mark.parametrize(
    ("fault", "at_step", "message"),
    [
        ("raise", 0, "the simulator broke.*go_wrong"),
        ("raise", 20, "the simulator broke.*go_wrong"),
        ("sys.exit", 20, "SystemExit: 3.*go_wrong"),
        ("os._exit", 0, "exited with code 7"),
        ("os._exit", 20, "exited with code 7"),
        pytest.param("segfault", 20, "SIGSEGV.*go_wrong", marks=pytest.mark.fresh_workers),
        ("hang", 0, "hangs.*worker_timeout.*go_wrong"),
        ("hang", 20, "hangs.*worker_timeout.*go_wrong"),
    ],
)
def test_a_failing_env_fails_the_run_quickly_and_cleanly(fault, at_step, message):
    kwargs = {"fault": fault, "at_step": at_step}
    count, timeout = 1 if fault == "segfault" else 2, 1.5 if fault == "hang" else 60
    data = small_data(
        Faulty, env_kwargs=kwargs, num_workers=count, worker_timeout=timeout, steps_per_epoch=32
    )
    started = time.monotonic()
    with pytest.raises(WorkerError, match=rf"(?s)Worker \d.*{message}"):
        fit(None, data, Snapshot(dirpath="."))
    assert time.monotonic() - started < 45
    assert not leftovers()
    assert at_step == 0 or load("last.ckpt").env_steps == 32


def test_a_slow_env_is_not_a_hung_one():
    class Slow(Counter):
        def step(self, action):
            time.sleep(0.25)
            return super().step(action)

    assert (
        fit(None, small_data(Slow, num_envs=1, total_steps=16, num_workers=1, worker_timeout=2)).env_steps
        == 16
    )


@pytest.mark.fresh_workers
def test_workers_outlive_stop_signals_but_a_killed_one_is_reported():
    class Signal(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            for number in [signal.SIGINT, signal.SIGTERM] if module.env_steps == 32 else [signal.SIGKILL]:
                workers()[0].send_signal(number)

    module = small_ppo()
    with pytest.raises(WorkerError, match=r"Worker 0 \(envs 0 to 1\) died: it was killed by SIGKILL"):
        fit(module, small_data(num_workers=1, total_steps=999), Signal())
    assert module.env_steps == 64
    assert not leftovers()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["killed", "interrupted"])
@pytest.mark.usefixtures("forked")
def test_nothing_outlives_the_parent_even_with_a_hung_env_that_has_children(number):
    command = write_script("""
        import os, pathlib, subprocess, time
        from rl_lightning.envs.tasks import Counter
        from tests.support.helpers import fit, small_data

        class Hung(Counter):
            def step(self, action):
                self.child = subprocess.Popen(["sleep", "600"])
                pathlib.Path(f"hung-{os.getpid()}").touch()
                time.sleep(600)

        fit(None, small_data(Hung, num_workers=2))
    """)
    named_memory = set(os.listdir("/dev/shm"))
    with subprocess.Popen(
        command,
    ) as parent:
        try:
            assert eventually(lambda: len(list(Path().glob("hung-*"))) == 2, 120)
            family = psutil.Process(parent.pid).children(recursive=True)
            held = [file for member in family for file in member.memory_maps() if "/dev/shm" in file.path]
            parent.send_signal(number)
            time.sleep(0.5)
            parent.send_signal(number)  # The first Ctrl-C waits for the training step.
            parent.wait(30)
        finally:
            parent.kill()
    assert len(family) == 4
    assert eventually(lambda: not any(map(is_running, family)), 10)
    assert {Path(file.path).name for file in held} & set(os.listdir("/dev/shm")) <= named_memory


@pytest.mark.fresh_workers
def test_an_env_may_start_and_terminate_children_of_its_own(tmp_path):
    class Parent(Counter):
        def __init__(self):
            super().__init__()
            self.child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            self.child.start()

        def close(self):
            time.sleep(0.2)
            self.child.terminate()
            self.child.join()
            (tmp_path / f"closed-{self.child.pid}").touch()

    assert fit(None, small_data(Parent, num_workers=1)).env_steps == 64
    assert len(list(tmp_path.glob("closed-*"))) == 3  # One was only looked at.
    assert not leftovers()


@pytest.mark.fresh_workers
def test_ids_registered_by_the_user_and_vector_envs_reach_workers():
    gymnasium.register("Mine-v0", lambda: Counter(4, label=9), max_episode_steps=2)
    try:
        batch = collect(
            lambda: VectorWrapper(SyncVectorEnv([lambda: gymnasium.make("Mine-v0")] * 2)),
            num_envs=4,
            num_workers=1,
        )
    finally:
        del gymnasium.registry["Mine-v0"]
    assert (batch["observation"][..., 0] == 9).all()
    assert batch["truncated"][1].all()


def test_an_env_that_cannot_be_sent_is_refused_or_sampled_here(fake_cpus, notices):
    fake_cpus([0, 1])
    lock = threading.Lock()

    def make():
        with lock:
            return Faulty("raise", at_step=-1)

    with pytest.raises(TypeError, match="sampler='serial'"):
        fit(None, small_data(make, num_workers=1))
    assert fit(small_ppo(compiled=False), small_data(make, total_steps=1e6), Stop()).env_steps == 32
    assert "without workers" in notices[-1]


class Stop(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = True


def test_a_notebook_trains_its_own_definitions_and_survives_an_interrupt():
    from jupyter_client.manager import start_new_kernel

    def execute(code):
        reply = client.execute_interactive(code, timeout=120, output_hook=lambda _: None)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])

    manager, client = start_new_kernel()
    try:
        execute(
            "import pathlib, numpy, torch\n"
            "from pytorch_lightning import Trainer\n"
            "from rl_lightning import PPOModule, SamplerDataModule\n"
            "from rl_lightning.envs.tasks import Counter\n"
            "class Env(Counter):\n"
            "    def step(self, action):\n"
            "        if self._episode == 100: pathlib.Path('running').touch()\n"
            "        return super().step(action)\n"
            "class Net(torch.nn.Linear):\n"
            "    def __init__(self, space): super().__init__(space.shape[0], 8)\n"
            "module = PPOModule(encoder=Net, n_epochs=1, compiled=False)\n"
            "def train(steps):\n"
            "    data = SamplerDataModule(lambda: Env(), num_envs=2, num_workers=1, total_steps=steps)\n"
            "    Trainer(accelerator='cpu').fit(module, data)"
        )
        client.execute("train(1e9)", stop_on_error=False)
        assert eventually(Path("running").exists, 120)
        children = psutil.Process(manager.provisioner.pid).children()
        family = [child for child in children if not is_a_library_helper(child)]
        manager.interrupt_kernel()
        assert len(family) == 1 and eventually(lambda: not any(map(is_running, family)), 20)
        client.get_shell_msg(timeout=60)
        execute(
            "assert module.predict(numpy.zeros(3))[0] in (0, 1)\n"
            "before = module.env_steps\n"
            "train(before + 1024)\n"
            "assert module.env_steps == before + 1024 > 1024"
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_fork_server_is_no_leftover_but_its_child_is():
    script = """
        import multiprocessing, time

        if __name__ == "__main__":
            from tests.support.helpers import leftovers

            child = multiprocessing.get_context("forkserver").Process(target=time.sleep, args=(60,))
            child.start()
            print(len(leftovers()))
            child.kill()
            child.join()
            print(len(leftovers()))
    """
    assert run_script(script, PYTHONPATH=str(Path(__file__).parents[2])).split() == ["1", "0"]
