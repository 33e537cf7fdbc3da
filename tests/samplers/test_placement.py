"""Where processes run, on made-up machines and on this one."""

import contextlib
import os
import sys

import psutil
import pytest
import torch
from pytorch_lightning import Callback

from rl_lightning import PPOModule, SACModule, SamplerDataModule
from rl_lightning.callbacks import AsyncThrottle
from rl_lightning.core import cgroups
from rl_lightning.samplers.placement import machine
from rl_lightning.samplers.placement.claims import CpuClaims
from rl_lightning.samplers.placement.codes import AffinityCode
from rl_lightning.samplers.placement.machine import Machine
from rl_lightning.samplers.placement.plan import share_of
from tests.support.helpers import fit, planned, small_data, workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="pins processes")


def hyperthreaded(cores, first=0, name="one", **quotas):
    return Machine(name, [(first + core, first + core + cores) for core in range(cores)], quotas)


def plain(cpus, name="one", **quotas):
    return Machine(name, [(cpu,) for cpu in cpus], quotas)


def singles(*cpus):
    return [(cpu,) for cpu in cpus]


@pytest.mark.parametrize(
    ("text", "where", "gpus", "placements"),
    [
        ("0slt_1gpu_1cpu", hyperthreaded(1), [0], [((0, 1), [(0, 1)])]),
        ("0slt_0gpu_4cpu_4cpr", hyperthreaded(4), [], [(range(8), [(0, 4), (1, 5), (2, 6), (3, 7)])]),
        ("1slt_8cpu_0gpu_4cpr_0hto_1res", plain(range(8)), [], [(range(4, 8), singles(5, 6, 7))]),
        ("1slt_8cpu_2gpu_2cxg_0hto", plain(range(8)), [1], [((4, 5), singles(4, 5))]),
        ("2slt_8cpu_2gpu_2cxg_0hto", plain(range(8)), [0], [((2, 3), singles(2, 3))]),
        (
            "0slt_4cpu_2gpu_2gpr_0hto",
            plain(range(4)),
            [0, 1],
            [((0, 1), singles(0, 1)), ((2, 3), singles(2, 3))],
        ),
        ("0slt_4cpu_2gpu_0hto_1ass_1sgr", plain(range(4)), [0], [((0,), singles(1, 2, 3))]),
        # Cores are numbered within the allowed set, and without `hto` they are the real ones.
        ("1slt_4cpu_0gpu_2cpr_0hto", plain([3, 5, 8, 9]), [], [((8, 9), singles(8, 9))]),
        ("1slt_2cpu_1cpr", Machine("", [(0, 1), (2, 3)], {}), [], [((2, 3), [(2, 3)])]),
        ("0slt_2cpu_2hto", plain(range(10, 14)), [], [(range(10, 14), [(10, 12), (11, 13)])]),
        ("1slt_4cpu_2cpr_4hto_2cpw", plain(range(8)), [], [((2, 3, 6, 7), [(2, 3, 6, 7)])]),
        ("1slt_4cpu_2cpr_2skt", hyperthreaded(8), [], [((4, 5, 12, 13), [(4, 12), (5, 13)])]),
        ("0slt_2cpu_1alt", hyperthreaded(2), [], [(range(4), singles(0, 1, 2, 3))]),
        ("0slt_4cpu_0gpu_2gpr_1ass", plain(range(4)), [], [((0,), singles(1)), ((2,), singles(3))]),
    ],
)
def test_affinity_codes(text, where, gpus, placements):
    code = AffinityCode(text)
    assert code.gpus == gpus and code.sampler_gpus == [1] * ("sgr" in text)
    for rank, (learner, expected) in enumerate(placements):
        placement = code.place(where, rank, len(placements))
        assert (placement.learner, placement.workers) == (tuple(learner), expected)


def test_a_code_may_share_the_learners_gpu_and_leave_processes_unpinned():
    code = AffinityCode("1slt_4cpu_2gpu_1ass_1oss_0saf")
    assert code.gpus == code.sampler_gpus == [1]
    assert code.place(plain(range(4)), 0, 1)[:2] == (None, [None])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1slt_4cpu_0gpu_4cpr", "slot 1, but the last slot is 0"),
        ("2slt_4cpu_2gpu", "the last slot is 1"),
        ("0slt_8cpu", r"needs 8 cores, but this job's CPUs, \[0, 1, 2, 3\], make 4"),
        ("0slt_4cpu_4hto", "with 4hto"),
        ("0slt_4cpus", "Did you mean 'cpu'"),
        ("0slt_4cpu_2cpu", "cpu twice"),
        ("0cpu", "at least 1"),
        ("2ass", "0 or 1"),
        ("1cpu_1ass", "leaves no worker a core"),
        ("4cpu_1gpu_2gpr", "2 GPUs"),
        ("4cpu_1sgr", "no GPU"),
        ("4cpu_8cpr", "8 of 4 cores"),
        ("slt0", "a code such as"),
        ("", "a code such as"),
    ],
)
def test_a_bad_code_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        AffinityCode(text).place(plain(range(4)), 0, 1)


@pytest.mark.parametrize(
    ("settings", "callbacks", "message"),
    [
        ({"affinity": "2cpu_1gpu"}, [], r"accelerator='gpu', devices=\[0\]"),
        ({"affinity": "2cpu_2gpr"}, [], "2 ranks"),
        ({"affinity": "2cpu_1ass"}, [], "AsyncThrottle"),
        ({"affinity": "2cpu"}, [AsyncThrottle()], "1ass"),
        ({"affinity": "2cpu_1alt"}, [], "sampler='alternating'"),
        ({"affinity": "1cpu", "num_workers": 2}, [], "room for 1 workers"),
        ({"affinity": [0], "num_workers": 1}, [], r"outside this job's allowed set, \[3, 5\]"),
    ],
)
def test_an_affinity_that_disagrees_with_the_run_is_refused(settings, callbacks, message, fake_cpus):
    fake_cpus([3, 5])
    with pytest.raises(ValueError, match=message):
        fit(None, small_data(**settings), *callbacks)


def test_four_workers_share_an_allowed_set_of_two(fake_cpus):
    fake_cpus([3, 5])
    assert planned(PPOModule(), SamplerDataModule(num_workers=4)).placement.workers == singles(3, 5, 3, 5)


def test_two_runs_take_different_cpus_until_one_ends(fake_cpus):
    cpus, (first, second, third) = range(4), (CpuClaims() for _ in range(3))
    assert [first.take(cpus), first.take(cpus), second.take(cpus), second.take(cpus)] == [0, 1, 2, 3]
    second.release()
    assert third.take(cpus) == 2
    first.release(), third.release()


def test_workers_take_whole_cores_first_and_leave_an_asynchronous_learner_its_own(fake_cpus, notices):
    fake_cpus(range(8), lambda cpu: (0, cpu // 2 * 2))
    assert planned(PPOModule(), SamplerDataModule(num_workers=5)).placement.workers == singles(0, 2, 4, 6, 1)
    placement = planned(SACModule(), SamplerDataModule(num_envs=2), AsyncThrottle()).placement
    assert (placement.learner, placement.workers) == ([0, 1, 6, 7], singles(2, 4))
    placement = planned(PPOModule(), SamplerDataModule(sampler="batched"), AsyncThrottle()).placement
    assert placement[:3] == ([0, 1], singles(4, 6, 5, 7), [2, 3])
    assert len(notices) == 3 and "learner on (0-1,6-7), workers on (2) (4)" in notices[1]


def test_ranks_get_disjoint_cores_and_parts_of_their_quotas():
    def shares(*machines):
        every = (share_of(machines, rank, None, pins=True) for rank in range(len(machines)))
        return [(sorted(cpu for core in share.cores for cpu in core), share.busy) for share in every]

    assert shares(*[hyperthreaded(4, job=6)] * 2) == [([0, 1, 4, 5], 3), ([2, 3, 6, 7], 3)]
    assert shares(*[hyperthreaded(1)] * 2) == [([0], 1), ([1], 1)]
    assert shares(*[plain([7])] * 2) == [([7], 1)] * 2
    assert shares(plain([0, 1]), plain([0, 1], "another")) == [([0, 1], 2)] * 2
    assert shares(plain([0, 1], task0=1), plain([2, 3], task1=2)) == [([0, 1], 1), ([2, 3], 2)]
    assert shares(plain([0, 1, 2]), plain([2])) == [([0, 1], 2), ([2], 1)]


@pytest.mark.parametrize(
    ("files", "environment", "expected"),
    [
        ({"own": "0::/job/step", "job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, {}, 3),
        (
            {"own": "3:cpu,cpuacct:/", "cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000"},
            {},
            2,
        ),
        (
            {"own": "3:cpu,cpuacct:/", "cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000"},
            {},
            8,
        ),
        ({}, {"SLURM_CPUS_ON_NODE": "6", "SLURM_CPUS_PER_TASK": "4"}, 4),
    ],
)
def test_quotas_limit_the_workers(files, environment, expected, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN", tmp_path / "own")
    monkeypatch.setattr(machine, "allowed_cpus", lambda: list(range(8)))
    assert planned(PPOModule(), SamplerDataModule(sampler="parallel")).workers == expected


def test_the_topology_is_read_socket_by_socket(tmp_path, monkeypatch):
    for cpu, (socket, siblings) in enumerate(
        [(0, "0,4"), (1, "1,5"), (0, "2-3"), (0, "2-3"), (0, "0,4"), (1, "1,5")]
    ):
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "physical_package_id").write_text(f"{socket}\n")
        (folder / "thread_siblings_list").write_text(f"{siblings}\n")
    monkeypatch.setattr(machine, "_CPUS", tmp_path)
    monkeypatch.setattr(machine, "allowed_cpus", lambda: [0, 2, 3, 4, 5])
    assert machine.this_machine().cores == [(0, 4), (2, 3), (5,)]


@pytest.mark.skipif(len(machine.allowed_cpus() or []) < 2, reason="needs two CPUs")
def test_a_pinned_learner_gets_its_cpus_and_threads_back():
    class Look(Callback):
        def on_train_batch_end(self, *_):
            self.seen = cpus_of_threads(), torch.get_num_threads(), workers()[0].cpu_affinity()

    def cpus_of_threads():
        found = set()
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):  # It has just ended.
                found.add(tuple(sorted(os.sched_getaffinity(thread.id))))
        return found

    allowed = machine.allowed_cpus()
    torch.set_num_threads(2)
    try:
        fit(None, small_data(affinity="0slt_2cpu_0gpu_0hto_1ass"), AsyncThrottle(), look := Look())
        assert look.seen == ({(allowed[0],)}, 1, [allowed[1]])
        assert (cpus_of_threads(), torch.get_num_threads()) == ({tuple(allowed)}, 2)
    finally:
        torch.set_num_threads(1)
