"""Envs that each keep to one task of a set."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TransformObservation

from rl_lightning.envs.unwrapping import AnyEnv, find_attribute


@dataclasses.dataclass(frozen=True)
class TaskSet:
    """
    Args:
        tasks: None where they are the env's own list.
        dealt: the places in that list that envs 0, 1 and so on get, starting again at the end.
        held_out: those that evaluation gets.
        is_shown: whether a task's numbers are added to each observation.
    """

    tasks: Sequence[Any] | None
    dealt: list[int]
    held_out: list[int]
    is_shown: bool

    def for_evaluation(self) -> "TaskSet":
        return dataclasses.replace(self, dealt=self.held_out)

    def to_plain(self) -> dict[str, Any]:
        return dict(vars(self.for_evaluation()))

    def assign(self, env: Any, number: int) -> gymnasium.Env:
        index = self.dealt[number % len(self.dealt)]
        tasks = own_tasks(env) if self.tasks is None else self.tasks
        if (set_task := _find(env, "set_task")) is not None:
            set_task(tasks[index])
        elif self.tasks is None and (reset_task := _find(env, "reset_task")) is not None:
            reset_task(index)
        else:
            raise ValueError(
                f"{type(env.unwrapped).__name__} has no way to be given a task. It must provide a method "
                "`set_task(task)`, or with its own list of `tasks` a method `reset_task(index)`."
            )
        return _showing(env, tasks, index) if self.is_shown else env


def own_tasks(env: AnyEnv) -> Sequence[Any]:
    tasks = _find(env, "tasks")
    if not isinstance(tasks, Sequence | np.ndarray) or not len(tasks):
        raise ValueError(
            f"{type(env.unwrapped).__name__} has no task list. It must provide a list `tasks`, the same in "
            "every copy, and a method `set_task(task)`. Or pass the list as tasks=."
        )
    return list(tasks)


def _find(env: AnyEnv, name: str) -> Any:
    if isinstance(env, VectorEnv):
        raise ValueError("Each task needs an env of its own, which a vector env lacks. Pass a single env.")
    return find_attribute(env, name)


def _numbers(task: Any) -> np.ndarray:
    parts = [task[name] for name in sorted(task)] if isinstance(task, Mapping) else [task]
    return np.concatenate([np.asarray(part, np.float32).reshape(-1) for part in parts])


def _showing(env: gymnasium.Env, tasks: Sequence[Any], index: int) -> gymnasium.Env:
    try:
        every = np.stack([_numbers(task) for task in tasks])
    except (TypeError, ValueError):
        every = np.array(np.nan)
    if not np.isfinite(every).all():
        raise ValueError(
            "show_task needs tasks that are each as many finite numbers, alone, in a list or in a dict, "
            f"but the first is {tasks[0]!r}."
        )
    own, numbers = env.observation_space, every[index]
    shown = spaces.Box(-np.inf, np.inf, numbers.shape)
    if isinstance(own, spaces.Box) and len(own.shape) == 1 and own.dtype != np.uint8:
        joined: Any = spaces.Box(
            np.r_[own.low, shown.low].astype("f"), np.r_[own.high, shown.high].astype("f")
        )
        return TransformObservation(env, lambda seen: np.concatenate([seen, numbers], dtype="f"), joined)
    both = spaces.Dict(observation=own, task=shown)
    return TransformObservation(env, lambda seen: {"observation": seen, "task": numbers}, both)
