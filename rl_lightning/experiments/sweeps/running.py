"""`sweep`, from Python and from the command line."""

import contextlib
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from typing import Any

from rl_lightning.core.files import holding, is_held
from rl_lightning.experiments.results.run import Run
from rl_lightning.experiments.results.runs import Runs
from rl_lightning.experiments.startup import heavy_imports
from rl_lightning.experiments.sweeps import attempts
from rl_lightning.experiments.sweeps.progress import Progress
from rl_lightning.experiments.sweeps.request import Request
from rl_lightning.experiments.sweeps.scheduling import Schedule, Starter
from rl_lightning.experiments.sweeps.variants import Trial, Variants

_MOST_LISTED = 20


def sweep(file: str | os.PathLike[str] | None = None, /, **keys: Any) -> Runs:
    """Train every variant on every seed, several at a time, and return the runs.

    Called again, it leaves finished runs alone and resumes the others. Once all have had their turn, it
    raises a RuntimeError if any has failed.

    Args:
        file: a sweep's YAML file.
        keys: what such a file holds, and laid over it: `preset`, `config`, `settings`, `grid`, `together`,
            `seeds`, `folder`, `slots`, `cpus_per_run`, `gpus_per_run`, `runs_per_gpu`, `affinity` and `ray`.
    """
    request = Request(file, keys)
    trials = _checked_trials(request, contextlib.nullcontext())
    _train(request, trials)
    return Runs(Run(trial.folder) for trial in trials)


def from_command_line(file: str, keys: dict[str, Any], is_dry: bool) -> None:
    request = Request(file, keys)
    try:
        trials = _checked_trials(request, heavy_imports())
        if is_dry:
            print("\n".join(f"{attempts.state_of(trial):<11}{trial.folder}" for trial in trials))
            return
        _train(request, trials)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    print(Runs(Run(trial.folder) for trial in trials).table())
    print(f"\nFor the curves: {shlex.join(['rl-lightning', 'plot', str(request.folder)])}")


def _checked_trials(request: Request, importing: contextlib.AbstractContextManager[None]) -> list[Trial]:
    variants = Variants(request)
    trials = variants.trials()
    # Seconds of imports, which the above does without.
    with importing:
        from rl_lightning.experiments.fit.lightning_cli import check_names

    check_names(variants.samples())
    return trials


def _train(request: Request, trials: list[Trial]) -> None:
    with contextlib.ExitStack() as stack:
        if not request.folder.exists():
            request.folder.mkdir(parents=True, exist_ok=True)
            stack.callback(_remove_if_empty, request)
        stack.enter_context(holding(request.folder, f"Another sweep is under way in {request.folder}."))
        pending = [trial for trial in trials if attempts.state_of(trial) != "finished"]
        if held := [trial.folder for trial in pending if trial.folder.exists() and is_held(trial.folder)]:
            raise ValueError(
                f"The run in {held[0]} is still under way, or saving. Try again once it has ended."
            )
        starters, where = stack.enter_context(_slots(request, pending)) if pending else ([], "")
        done = len(trials) - len(pending)
        progress = stack.enter_context(contextlib.closing(Progress(len(trials), done, len(starters))))
        progress.say(f"{request.folder}: {done} of {len(trials)} runs are finished.{where}")
        schedule = Schedule(pending, starters, progress)
        schedule.run()
    _report(schedule, len(trials))


@contextlib.contextmanager
def _slots(request: Request, pending: list[Trial]) -> Iterator[tuple[list[Starter], str]]:
    """What starts a run in each slot, and a sentence on where they are."""
    from rl_lightning.experiments.sweeps import on_ray, slots
    from rl_lightning.samplers.placement.machine import this_machine

    wants_gpu = any(trial.config.get("trainer", {}).get("accelerator") != "cpu" for trial in pending)
    if request.ray:
        with on_ray.joined(request, wants_gpu) as cluster:
            yield [cluster.start] * min(cluster.slots, len(pending)), f" Slots: {cluster.slots}, on Ray."
    else:
        local = slots.local_slots(request, this_machine(), len(pending), wants_gpu)
        listed = "; ".join(filter(None, map(str, local))) or str(len(local))
        yield [slot.start for slot in local], f" Slots: {listed}."


def _remove_if_empty(request: Request) -> None:
    with contextlib.suppress(OSError):
        request.folder.rmdir()


def _report(schedule: Schedule, total: int) -> None:
    if schedule.signals:
        print("The sweep was interrupted. Run it again to go on.", file=sys.stderr)
        if schedule.signals[0] == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + schedule.signals[0])
    if unfinished := schedule.unfinished:
        lines = [
            f"  {trial.name}: {status.get('error', 'stopped by a signal')}\n    {trial.folder / attempts.LOG}"
            for trial, status in unfinished[:_MOST_LISTED]
        ]
        lines += [f"  and {len(unfinished) - _MOST_LISTED} more"] * (len(unfinished) > _MOST_LISTED)
        summary = f"{len(unfinished)} of {total} runs failed. Run the sweep again to retry them."
        raise RuntimeError("\n".join([summary, *lines]))
