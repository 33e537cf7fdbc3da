"""Joining a Ray cluster, or starting one that talks to nothing but loopback."""

import contextlib
import importlib.util
import logging
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

from rl_lightning.core.extras import install_command

_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name this works on Linux too. Without it, Ray finds its own address by a route to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def require_ray(feature: str = "sampler='ray'") -> None:
    if importlib.util.find_spec("ray") is None:
        raise ImportError(f"{feature} needs Ray: {install_command('ray')}")


@contextlib.contextmanager
def cluster(local_cpus: int, ranks: int = 1) -> Iterator[tuple[ModuleType, int]]:
    """Gives `ray`, connected, and one rank's share of the CPUs.

    It stays connected as it was, or joins the cluster that it finds, or starts a local one for this rank.
    """
    import ray
    from ray._private import services

    if ray.is_initialized():
        yield ray, _cpus_of(ray) // ranks
        return
    with contextlib.ExitStack() as stack:
        address = services.get_ray_address_from_environment(None, None)
        options: dict[str, Any] = {"address": address, "logging_level": logging.WARNING}
        if address in (None, "local"):
            folder = tempfile.mkdtemp(prefix="ray", dir="/tmp")  # Its sockets need a short path.
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(loopback_only())
            options |= {
                "address": "local",
                "num_cpus": local_cpus,
                "include_dashboard": False,
                "_temp_dir": folder,
            }
            ranks = 1
        stack.callback(ray.shutdown)
        with _signals_left_alone():
            ray.init(**options)
        yield ray, _cpus_of(ray) // ranks


def _cpus_of(ray: ModuleType) -> int:
    return int(ray.cluster_resources().get("CPU", 0))


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """For a Ray that is started within this block."""
    from ray._private import node, ray_constants

    with (
        mock.patch.dict(os.environ, _LOCAL_ENVIRONMENT),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage reports off, this server asks the clouds' metadata addresses.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        yield


@contextlib.contextmanager
def _signals_left_alone() -> Iterator[None]:
    """Ray replaces the SIGTERM handler. And its processes must outlive a signal to ours, which then saves."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.getsignal(signal.SIGTERM)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1})  # Which they inherit.
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
