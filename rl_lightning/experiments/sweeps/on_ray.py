"""Runs on a Ray cluster. Each has an actor, which holds its resources and starts it as usual."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_lightning.experiments.results import records
from rl_lightning.experiments.sweeps import attempts
from rl_lightning.experiments.sweeps.process import RunProcess, import_paths
from rl_lightning.experiments.sweeps.request import Request
from rl_lightning.experiments.sweeps.variants import Trial
from rl_lightning.samplers import ray_cluster
from rl_lightning.samplers.placement.claims import CpuClaims
from rl_lightning.samplers.placement.machine import allowed_cpus, this_machine


class _Host:
    def start(
        self, arguments: list[str], log: Path, paths: list[str], folder: str, width: int, has_gpus: bool
    ) -> str | None:
        """Returns what stands in the way, if anything does."""
        if not (log.parent / records.VARIANT).exists():
            return f"its Ray node cannot see {log.parent}. Put the sweep's folder on a shared file system"
        with contextlib.suppress(OSError):
            os.chdir(folder)
        self._claims, free = CpuClaims(), allowed_cpus() or []
        cpus: list[int] = []
        while free and len(cpus) < width:  # Ray counts CPUs, but does not keep a process on its own.
            cpus.append(self._claims.take(free))
            free.remove(cpus[-1])
        # Ray has made this actor's own GPUs the visible ones, if it has any.
        self._process = RunProcess(arguments, log, paths, cpus or None, width, None if has_gpus else [])
        return None

    def poll(self) -> int | None:
        return self._process.poll()

    def stop(self) -> None:
        self._process.stop()

    def kill(self) -> int:
        return self._process.kill()


class RayProcess:
    """As `RunProcess`. No call waits for the cluster, which may have no room for the run yet."""

    def __init__(self, ray: Any, actor: Any, started: Any) -> None:
        self._ray, self._actor, self._reply = ray, actor, started
        self._has_started = False
        self._is_stopping = False
        self.cause: str | None = None

    def poll(self) -> int | None:
        if not self._ray.wait([self._reply], timeout=0)[0]:
            return self.kill() if self._is_stopping and not self._has_started else None
        try:
            answer = self._ray.get(self._reply)
        except self._ray.exceptions.RayError as error:
            answer = f"its Ray actor was lost: {str(error).strip().splitlines()[-1]}"
        if answer is None:
            self._has_started, self._reply = True, self._actor.poll.remote()
            return None
        self._ray.kill(self._actor)
        self.cause, status = (answer, 1) if isinstance(answer, str) else (None, answer)
        return status

    def stop(self) -> None:
        self._is_stopping = True
        self._actor.stop.remote()

    def kill(self) -> int:
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._ray.get(self._actor.kill.remote(), timeout=10 if self._has_started else 0.1)
        self._ray.kill(self._actor)
        return -9


class Cluster:
    def __init__(self, ray: Any, request: Request, wants_gpu: bool) -> None:
        self._ray = ray
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._cpus = request.cpus_per_run or 1
        gpus = request.gpus_per_run
        gpus = int(wants_gpu and any(node.get("GPU") for node in nodes)) if gpus is None else gpus
        if gpus > 1 and (request.runs_per_gpu or 1) > 1:
            raise ValueError("On Ray, only runs of one GPU can share it. Leave out runs_per_gpu.")
        self._gpus = gpus / (request.runs_per_gpu or 1)
        needs = {name: need for name, need in (("CPU", self._cpus), ("GPU", self._gpus)) if need}
        room = sum(
            min(int(node.get(name, 0) / need + 1e-6) for name, need in needs.items()) for node in nodes
        )
        self.slots = request.slots or room  # More than there is room for makes an autoscaling cluster grow.
        if not self.slots:
            raise ValueError(
                f"No node of the Ray cluster has {self._cpus} CPUs and {gpus} GPUs for a run. Ask for "
                "less, or if the cluster can grow, set slots."
            )

    def start(self, trial: Trial) -> RayProcess:
        arguments, log = attempts.prepare(trial, None), trial.folder.absolute() / attempts.LOG
        actor = self._ray.remote(num_cpus=self._cpus, num_gpus=self._gpus)(_Host).remote()
        started = actor.start.remote(arguments, log, import_paths(), os.getcwd(), self._cpus, self._gpus > 0)
        return RayProcess(self._ray, actor, started)


@contextlib.contextmanager
def joined(request: Request, wants_gpu: bool) -> Iterator[Cluster]:
    ray_cluster.require_ray("A sweep with ray")
    with ray_cluster.cluster(len(this_machine().cpus)) as (ray, _):
        yield Cluster(ray, request, wants_gpu)
