"""Workers that trade CPUs. No test here races the clock: a busy machine would decide it."""

import os
import time
from multiprocessing.connection import wait

import pytest

from rl_lightning.envs.tasks import Counter
from rl_lightning.samplers import parallel
from rl_lightning.samplers.placement import machine
from tests.support.helpers import collect, eventually


class StillWorker:
    def __init__(self, cpu, progress):
        self.cpus, self.progress, self.connection = [cpu], progress, f"connection {cpu}"

    def pin(self, cpus):
        self.cpus = cpus


@pytest.mark.parametrize(
    ("progress", "seconds", "cpus", "waits"),
    [
        ([89, 100], 3.0, [1, 0], [1.5]),
        ([91, 100], 3.0, [0, 1], [1.5]),
        ([100, 70, 10], 3.0, [2, 1, 0], [1.5]),
        ([50, 100, 10, 80], 3.0, [3, 2, 1, 0], [1.5]),
        ([10, 100], 0.01, [0, 1], []),
    ],
    ids=["far behind", "nearly level", "the middle one stays", "the last with the first", "too short"],
)
def test_who_trades_halfway_through_a_collection(progress, seconds, cpus, waits, monkeypatch):
    waited = []
    monkeypatch.setattr(parallel, "wait", lambda _, timeout: waited.append(timeout))
    workers = [StillWorker(cpu, steps) for cpu, steps in enumerate(progress)]
    parallel.even_out(workers, seconds)
    assert [worker.cpus for worker in workers] == [[cpu] for cpu in cpus]
    assert waited == waits


@pytest.mark.skipif(len(machine.allowed_cpus() or []) < 2, reason="needs two CPUs to pin workers to")
@pytest.mark.parametrize("is_placed", [False, True], ids=["auto", "placed"])
def test_workers_trade_cpus_unless_the_user_placed_them(is_placed, fake_cpus, monkeypatch, tmp_path):
    slow, fast = machine.allowed_cpus()[:2]

    class Stalling(Counter):
        """In the second collection, it takes 2 steps on one CPU or 10 on the other, and waits to be moved."""

        steps_taken = 0

        def step(self, action):
            cpus = os.sched_getaffinity(0)
            if self.steps_taken == 0:
                time.sleep(0.05)  # The first collection shows that moving is worth while.
            if self.steps_taken == 16 + (2 if cpus == {slow} else 10) and not self.marker().exists():
                self.marker().touch()
                eventually(lambda: os.sched_getaffinity(0) != cpus, 1 if is_placed else 30)
            self.steps_taken += 1
            observation, _, *rest = super().step(action)
            return observation, float(os.sched_getaffinity(0) == {slow}), *rest

        def marker(self):
            return tmp_path / f"stalled-{os.getpid()}"

    def wait_until_both_stall(*arguments):
        assert eventually(lambda: len(list(tmp_path.glob("stalled-*"))) == 2)
        wait(*arguments)

    monkeypatch.setattr(parallel, "wait", wait_until_both_stall)
    fake_cpus([slow, fast])
    batch = collect(Stalling, num_workers=2, affinity=[slow, fast] if is_placed else "auto")
    on_slow_cpu = batch["reward"].T.tolist()
    assert on_slow_cpu == ([[1] * 32, [0] * 32] if is_placed else [[1] * 18 + [0] * 14, [0] * 26 + [1] * 6])
