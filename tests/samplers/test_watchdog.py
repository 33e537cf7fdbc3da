"""Envs in the learner's own process: their hangs, and their child processes."""

import contextlib
import ctypes
import io
import multiprocessing
import os
import pdb
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import psutil
import pytest
from gymnasium.vector import AsyncVectorEnv
from pytorch_lightning.callbacks import LambdaCallback

from rl_lightning import BEARModule, OfflineDataModule, collect
from rl_lightning.callbacks import Evaluation
from rl_lightning.envs.tasks import Counter
from rl_lightning.samplers import hangs
from rl_lightning.samplers.watchdog import EnvTimeoutError
from tests.support.helpers import eventually, fit, is_running, leftovers, small_data

pytestmark = [
    pytest.mark.reaped,
    pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc"),
]
TIMEOUT = 0.3


def sleep():
    time.sleep(100)


def spin():
    while True:
        pass


def read():
    os.read(os.pipe()[0], 1)


def env_that(act, where, times=1):
    """Acts in the first calls of one method, over all its copies in a process."""
    left = [times]

    def method(self, *args, **kwargs):
        if left[0]:
            left[0] -= 1
            act()
        return getattr(Counter, where)(self, *args, **kwargs)

    return type("Acting", (Counter,), {where: method})


def watched(env=Counter, **settings):
    return small_data(env, **{"worker_timeout": TIMEOUT} | settings)


@pytest.mark.parametrize("in_evaluation", [False, True])
@pytest.mark.parametrize(("where", "act"), [("__init__", sleep), ("reset", read), ("step", spin)])
def test_a_hang_ends_the_run_with_the_place(where, act, in_evaluation):
    env = env_that(act, where)
    with pytest.raises(EnvTimeoutError, match=rf"(?s)0\.3 s.*worker_timeout.*in {act.__name__}"):
        fit(None, watched(), Evaluation(env=env)) if in_evaluation else fit(None, watched(env))
    assert not leftovers() and "env watchdog" not in [each.name for each in threading.enumerate()]


def test_evaluation_is_watched_beside_stored_data():
    class Stuck(gymnasium.Wrapper):
        def step(self, action):
            sleep()

    collect("data", env="Pendulum-v1", episodes=1)
    data = OfflineDataModule("data", total_steps=1, worker_timeout=TIMEOUT)
    with pytest.raises(EnvTimeoutError):
        fit(BEARModule(hidden_sizes=[]), data, Evaluation(env=lambda: Stuck(gymnasium.make("Pendulum-v1"))))


@pytest.mark.filterwarnings("ignore:.*Calling `close` while waiting")
def test_a_hung_vector_env_is_not_waited_for_and_leaves_no_process():
    with pytest.raises(EnvTimeoutError):
        fit(None, watched(lambda: AsyncVectorEnv([env_that(sleep, "step")] * 2), worker_timeout=1))
    assert eventually(lambda: not multiprocessing.active_children(), 5)


def test_a_hang_in_closing_does_not_fail_a_finished_run(notices):
    assert fit(None, watched(), Evaluation(env=env_that(sleep, "close"))).env_steps == 64
    assert "did not close in time" in notices[-1]


def test_an_env_cannot_swallow_the_error():
    def shrug():
        with contextlib.suppress(Exception):
            sleep()

    with pytest.raises(EnvTimeoutError):
        fit(None, watched(env_that(shrug, "step")))


def test_a_run_in_another_thread_is_watched():
    with ThreadPoolExecutor() as pool, pytest.raises(EnvTimeoutError, match="worker_timeout"):
        pool.submit(fit, None, watched(env_that(spin, "step"))).result()


def test_only_the_time_of_one_call_counts():
    slow = env_that(lambda: time.sleep(TIMEOUT / 3), "__init__", times=8)
    pause = LambdaCallback(on_train_epoch_end=lambda *_: time.sleep(2 * TIMEOUT))
    assert fit(None, watched(slow, num_envs=8, rollout_steps=8), pause).env_steps == 64
    unhurried = env_that(lambda: time.sleep(2 * TIMEOUT), "step")
    assert fit(None, watched(unhurried, worker_timeout=None)).env_steps == 64


def test_a_breakpoint_may_take_its_time():
    class Keyboard(io.StringIO):
        def readline(self):
            time.sleep(3 * TIMEOUT)
            return "continue\n"

    def stop():
        pdb.Pdb(stdin=Keyboard(), stdout=screen, nosigint=True, readrc=False).set_trace()

    screen = io.StringIO()
    assert fit(None, watched(env_that(stop, "step"))).env_steps == 64
    assert "(Pdb)" in screen.getvalue()


@contextlib.contextmanager
def learner(run):
    """A process of its own, which need not import torch again."""
    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def start_children():
    """A program, one with no parent, and a fork."""
    ids = [subprocess.Popen(["sleep", "100"], start_new_session=True).pid]
    ids.append(int(subprocess.check_output("sleep 100 > /dev/null & echo $!", shell=True)))
    if not (fork := os.fork()):
        sleep()
        os._exit(0)
    Path("partial").write_text(" ".join(map(str, [*ids, fork])))
    Path("partial").rename("children")


def children():
    assert eventually(Path("children").exists)
    return [psutil.Process(int(each)) for each in Path("children").read_text().split()]


@pytest.mark.parametrize("library", [ctypes.CDLL, ctypes.PyDLL], ids=["gil released", "gil held"])
def test_native_code_that_never_returns_ends_the_process(library, capfd, monkeypatch):
    def deadlock():
        start_children()
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            library(None).pthread_mutex_lock(mutex)

    monkeypatch.setattr(hangs, "GRACE_SECONDS", 0.5)
    with learner(lambda: fit(None, watched(env_that(deadlock, "step")))) as process:
        family = children()
        assert eventually(lambda: process.exitcode, 60)
    said = capfd.readouterr().err
    assert "EnvTimeoutError" in said and "worker_timeout" in said and "in deadlock" in said
    assert eventually(lambda: not any(map(is_running, family)), 10)


def test_a_suspended_run_does_not_wake_to_a_timeout():
    def wait():
        Path("waiting").touch()
        eventually(Path("go").exists)

    with learner(lambda: fit(None, watched(env_that(wait, "step"), worker_timeout=1))) as process:
        assert eventually(Path("waiting").exists)
        os.kill(process.pid, signal.SIGSTOP)
        time.sleep(2 + hangs.GRACE_SECONDS)
        os.kill(process.pid, signal.SIGCONT)
        time.sleep(0.2)
        Path("go").touch()
        assert eventually(lambda: process.exitcode is not None) and process.exitcode == 0


@pytest.mark.parametrize("in_evaluation", [False, True])
def test_the_children_of_envs_die_with_a_killed_run_and_no_others(in_evaluation):
    def run():
        Path("bystander").write_text(str(subprocess.Popen(["sleep", "100"]).pid))
        env = env_that(lambda: (start_children(), sleep()), "step")
        if in_evaluation:
            fit(None, small_data(Counter, num_workers=1), Evaluation(env=env))
        fit(None, small_data(env))

    with learner(run):
        family = children()
    bystander = psutil.Process(int(Path("bystander").read_text()))
    assert eventually(lambda: not any(map(is_running, family)), 10) and is_running(bystander)
    bystander.kill()


def test_a_child_that_its_env_forgets_dies_when_the_program_exits(monkeypatch):
    at_exit, started = [], []
    monkeypatch.setattr("atexit.register", at_exit.append)
    env = env_that(lambda: started.append(subprocess.Popen(["sleep", "100"], env={})), "reset")
    fit(None, watched(), Evaluation(env=env))
    assert started[0].poll() is None
    for callback in at_exit:
        callback()
    assert started[0].wait(10) == -signal.SIGKILL
