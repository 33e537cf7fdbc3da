import builtins
import gc
import logging
import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from rl_lightning.compiler.lowering import Lowering
from rl_lightning.core.log import logger
from rl_lightning.samplers.placement import machine
from tests.support import shortcuts

PRINT = print
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")
torch.set_num_threads(1)
shortcuts.read_installed_packages_once()
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has its background jobs ignore it.
os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side.
# For the processes that tests start.
os.environ["PYTHONPATH"] = os.pathsep.join(
    map(str, [Path(__file__).parents[1], Path(__file__).parent / "support/startup"])
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if Path("/sys/class/net/lo").exists() else "lo0"
# A test's Ray must be one that it starts, on loopback, and its machine must not look like a cluster's.
os.environ |= {
    "RAY_ADDRESS": "local",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
for name in [name for name in os.environ if name.startswith("SLURM_")]:
    del os.environ[name]


def pytest_collection_modifyitems(items):
    """The long tests go first, so that workers end together."""
    items.sort(key=lambda item: item.path.parent.name not in ("system", "experiments"))


@pytest.fixture(autouse=True, scope="session")
def _own_compile_cache(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()  # Workers of xdist have theirs side by side, and share a cache.
    os.environ["RL_LIGHTNING_CACHE"] = str(
        (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache"
    )


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    builtins.print = PRINT  # Ray puts its own in the place of it.
    gc.collect()
    gc.freeze()  # What has outlived a test is mostly imports, which no later `gc.collect` need search.
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)


@pytest.fixture
def fake_cpus(monkeypatch, tmp_path):
    """A machine with these allowed CPUs and no other run. `locate` gives the socket and core of a CPU."""

    def fake(cpus, locate=lambda cpu: (0, cpu)):
        monkeypatch.setattr(machine, "allowed_cpus", lambda: list(cpus))
        monkeypatch.setattr(machine, "_locate", locate)
        return machine.this_machine()

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(machine, "_cgroup_quotas", dict)
    return fake


@pytest.fixture
def no_kernels(monkeypatch):
    """Replays leave every operation to PyTorch, which spares a build for each recording."""
    monkeypatch.setattr(Lowering, "__call__", lambda self, call: None)


@pytest.fixture
def forked(monkeypatch):
    """The Python programs that a test starts are forks of it, and so have imported everything already."""
    shortcuts.fork_programs(monkeypatch)


@pytest.fixture
def notices():
    """The messages that the library logs during a test."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)


@pytest.fixture(autouse=True)
def _shortcuts(request, monkeypatch):
    if not request.node.get_closest_marker("optimised"):
        shortcuts.build_without_optimising(monkeypatch)
    if not request.node.get_closest_marker("reaped"):
        shortcuts.start_no_reaper(monkeypatch)
    if not request.node.get_closest_marker("fresh_workers") and shortcuts.can_fork():
        shortcuts.fork_workers(monkeypatch)
