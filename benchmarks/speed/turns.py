"""Timed runs that take turns many times a second, so that a shared machine's swings meet them all alike."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time

import psutil

TURN_SECONDS = 0.2
_FLAG = "BENCHMARK_TAKES_TURNS"


def wait_for_the_others():
    """For a run that has started up, just before it reads the clock."""
    if os.environ.get(_FLAG):
        os.kill(os.getpid(), signal.SIGSTOP)


def in_turns(commands, environment):
    """Each prints a `rate` and the `period` that it is from. The rate is corrected to its own turns."""
    with contextlib.ExitStack() as stack:
        runs = []
        for command in commands:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            errors = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = subprocess.Popen(
                command, cwd=folder, env=environment | {_FLAG: "1"}, stdout=log, stderr=errors
            )
            family = [psutil.Process(process.pid)]
            stack.callback(_signal, family, signal.SIGKILL)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            family += family[0].children(recursive=True)
            _signal(family, signal.SIGSTOP)
            runs.append((process, family, log, errors, []))
        while going := [run for run in runs if run[0].poll() is None]:
            for _, family, *_, turns in going:
                started = time.perf_counter()
                _signal(family, signal.SIGCONT)
                time.sleep(TURN_SECONDS)
                _signal(family, signal.SIGSTOP)
                turns.append((started, time.perf_counter()))
        return [_result(process, log, errors, turns) for process, _, log, errors, turns in runs]


def own_seconds(period, turns):
    return sum(max(0, min(end, period[1]) - max(start, period[0])) for start, end in turns)


def _signal(family, number):
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _result(process, log, errors, turns):
    log.seek(0), errors.seek(0)
    if process.returncode:
        sys.exit(f"{process.args} failed:\n{errors.read()}")
    result = json.loads(log.read().splitlines()[-1])
    start, end = result["period"]
    return result | {"rate": result["rate"] * (end - start) / own_seconds((start, end), turns)}
