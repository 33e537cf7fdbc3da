"""Changing the task in the middle of a run."""

from collections.abc import Mapping, Sequence
from typing import Any

from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.envs.calls import EnvCall
from rl_lightning.training.lightning_package import pl


class Transfer(pl.Callback):
    """Calls a method of every training env, in whichever worker it lives, once the run reaches a step.

    The call comes between two collections, and episodes go on. Envs that are made later, by a resumed run or
    a restarted worker, get it right after their first reset.

    Args:
        step: the env step, over all ranks.
        method: the name of a method of the env or of one of its wrappers.
        args: its positional arguments.
        kwargs: its keyword arguments.
        evaluation: also call it on the envs of each `Evaluation` that has no `env` of its own.
    """

    def __init__(
        self,
        *,
        step: Count,
        method: str = "transfer",
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        evaluation: bool = True,
    ) -> None:
        if not isinstance(method, str):
            raise TypeError(f"method must be the name of a method of the env, not {method!r}.")
        if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping | None):
            raise TypeError(f"args must be a list and kwargs a dict, not {args!r} and {kwargs!r}.")
        self.step = checks.count("step", step, 0)
        self.call = EnvCall(method, tuple(args), dict(kwargs or {}))
        self.evaluation = checks.flag("evaluation", evaluation)
