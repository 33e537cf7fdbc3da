"""When a call of an env counts as hung, and what is then said. The reaper imports this: keep it light."""

import math
import os
import re

ENV_CALLERS = os.path.join("rl_lightning", "envs", "")
"""Every call of an env comes from a file in this folder."""
GRACE_SECONDS = 5.0
"""What an env gets to close, or to give way to an error."""
START_SECONDS = 120.0
"""Importing from a cold disk is slow, and says nothing about whether the env hangs."""

_DEBUGGERS = re.compile(r"[/\\]([bp]db\.py|_?pydevd|IPython[/\\]terminal)")


def patience(files: str, timeout: float) -> float:
    """The seconds that a call may take, given the names of the files that it is in."""
    if _DEBUGGERS.search(files):
        return math.inf
    return max(timeout, START_SECONDS) if "importlib._bootstrap" in files else timeout


def poll_seconds(timeout: float | None) -> float:
    return 1.0 if timeout is None else min(timeout / 10, 1.0)


def describe_hang(timeout: float, stack: str) -> str:
    return (
        f"An env in the learner's process hangs: it has made no progress for {timeout:g} s. If it is only "
        f"slow, raise the DataModule's worker_timeout.\n{stack}"
    )


def announce_end(message: str) -> None:
    """Where no error can be raised. It takes no lock, since the hung thread may hold that of `sys.stderr`."""
    os.write(
        2, f"\nEnvTimeoutError: {message}\nThe env cannot be interrupted, so the process ends.\n".encode()
    )
