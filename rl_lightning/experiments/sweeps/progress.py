"""Shows how far a sweep is: as bars on a terminal, and as lines in a log or a notebook."""

import contextlib
import sys
import time
from collections import Counter
from typing import Any

from tqdm import tqdm

from rl_lightning.experiments.results import records
from rl_lightning.experiments.sweeps.variants import Trial

_LINE_SECONDS = 20.0
_BAR_SECONDS = 0.5
_MOST_BARS = 16


class Progress:
    def __init__(self, total: int, finished: int, slots: int) -> None:
        self._total = total
        self._counts = Counter({"finished": finished})
        self._bars: list[Any] = []
        if sys.stderr.isatty():
            look: Any = {"dynamic_ncols": True, "leave": False}
            self._bars = [
                tqdm(bar_format="{desc}", position=n, **look) for n in range(min(slots, _MOST_BARS) + 1)
            ]
        self._shown_at = time.monotonic()

    def say(self, line: str) -> None:
        tqdm.write(line, file=sys.stderr)

    def ended(self, trial: Trial, status: dict[str, Any]) -> None:
        self._counts[status["state"]] += 1
        detail = status.get("error") or _position(status)
        event = f"[{self._counts.total()}/{self._total}] {status['state']} {trial.name}"
        self.say(f"{event}: {detail}" if detail else event)

    def show(self, running: list[Trial]) -> None:
        if not running or time.monotonic() - self._shown_at < (_BAR_SECONDS if self._bars else _LINE_SECONDS):
            return
        self._shown_at = time.monotonic()
        counts = {
            **self._counts,
            "running": len(running),
            "waiting": self._total - self._counts.total() - len(running),
        }
        lines = [", ".join(f"{count} {state}" for state, count in counts.items() if count)]
        for trial in running[:_MOST_BARS]:
            status: dict[str, Any] = {}
            with contextlib.suppress(OSError, ValueError):  # A network file system may lag.
                status = records.read(trial.folder / records.STATUS)
            lines.append(f"  {_bar(status)} {trial.name}: {_position(status) or 'starting'}")
        if not self._bars:
            self.say("\n".join(lines))
        for bar, line in zip(self._bars, lines + [""] * len(self._bars), strict=False):
            bar.set_description_str(line)

    def close(self) -> None:
        for bar in reversed(self._bars):
            bar.close()


def _bar(status: dict[str, Any]) -> str:
    done = min(10 * status["env_steps"] // status["total_steps"], 10) if status.get("total_steps") else 0
    return f"[{'#' * done:.<10}]"


def _position(status: dict[str, Any]) -> str:
    if "env_steps" not in status:
        return ""
    budget = f" of {status['total_steps']:,}" if status["total_steps"] else ""
    score = "" if status["train_return"] is None else f", training return {status['train_return']:.4g}"
    return f"{status['env_steps']:,}{budget} steps{score}"
