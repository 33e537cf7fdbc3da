"""One run's process, seen from the sweep. `cli/sweep_run.py` is its other end."""

import contextlib
import os
import shlex
import site
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

import psutil

CPUS = "RL_LIGHTNING_SLOT_CPUS"
GRACE_SECONDS = 120.0
"""For a run to save and stop."""
_MARK = "RL_LIGHTNING_SWEEP_RUN"  # In the environment of all that a run starts, however it is orphaned.
_LINGER_SECONDS = 3.0
# With these, Lightning would take each run for one task of the job, or for a rank, or reuse its seed.
_NOT_INHERITED = (
    *("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_PROCID", "SLURM_LOCALID", "PL_GLOBAL_SEED"),
    *("LOCAL_RANK", "RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
)


def import_paths() -> list[str]:
    """Those of the script or notebook, so that a run can import what it can."""
    standard = [Path(root, "lib") for root in (sys.prefix, sys.base_prefix)]
    standard += map(Path, [*site.getsitepackages(), site.getusersitepackages()])
    paths = (Path(os.path.abspath(path)) for path in sys.path)
    return [str(path) for path in paths if not any(map(path.is_relative_to, standard))]


class RunProcess:
    cause: str | None = None
    """Why it ended, where its log cannot tell."""

    def __init__(
        self,
        arguments: Sequence[str],
        log: Path,
        paths: Sequence[str],
        cpus: Sequence[int] | None = None,
        threads: int | None = None,
        gpus: Sequence[str] | None = None,
    ) -> None:
        self._mark = uuid.uuid4().hex
        environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        environment |= {_MARK: self._mark, "PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        if cpus is not None:
            environment[CPUS] = ",".join(map(str, cpus))
        if threads is not None:
            environment["OMP_NUM_THREADS"] = str(threads)
        if gpus is not None:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        with log.open("ab", buffering=0) as output:
            output.write(os.fsencode(f"\n$ {shlex.join(['rl-lightning', *arguments])}\n"))
            self._process = subprocess.Popen(
                [sys.executable, "-m", "rl_lightning.experiments.cli.sweep_run", *arguments],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the sweep, which then has each run save.
            )
        self._deadline: float | None = None

    def poll(self) -> int | None:
        """The exit status, once the process and all that it started are gone."""
        status = self._process.poll()
        if status is not None and self._deadline is None:
            self._deadline = time.monotonic() + _LINGER_SECONDS
        is_overdue = self._deadline is not None and time.monotonic() > self._deadline
        if is_overdue or (status is not None and not self._family()):
            return self.kill()
        return None

    def stop(self) -> None:
        """Ask it to save and end."""
        self._deadline = self._deadline or time.monotonic() + GRACE_SECONDS
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(b"\n")  # type: ignore[union-attr]

    def kill(self) -> int:
        self._process.kill()
        status = self._process.wait()
        self._process.stdin.close()  # type: ignore[union-attr]
        deadline = time.monotonic() + _LINGER_SECONDS
        while (family := self._family()) and time.monotonic() < deadline:
            for member in family:
                with contextlib.suppress(psutil.Error):
                    member.kill()
            time.sleep(0.01)
        return status

    def _family(self) -> list[psutil.Process]:
        family = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):  # A zombie has no environment.
                if (process := psutil.Process(pid)).environ().get(_MARK) == self._mark:
                    family.append(process)
        return family
