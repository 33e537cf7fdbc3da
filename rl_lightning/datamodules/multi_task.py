"""The DataModule for a set of tasks."""

import contextlib
import math
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lightning.core import checks
from rl_lightning.core.contracts import Learner
from rl_lightning.core.declarations import setting
from rl_lightning.datamodules.base import fixed_setting
from rl_lightning.datamodules.sampler import SamplerDataModule
from rl_lightning.envs.maker import EnvMaker
from rl_lightning.envs.task_sets import TaskSet, own_tasks

_DEFAULT_ENV = "rl_lightning/HiddenGoal-v0"


def _check_tasks(name: str, tasks: Any) -> list[Any] | None:
    if tasks is None:
        return None
    if not (isinstance(tasks, list | tuple | np.ndarray) and len(tasks)):
        raise ValueError(f"{name} must be a list with at least one task, not {tasks!r}.")
    return tasks.tolist() if isinstance(tasks, np.ndarray) else list(tasks)


class MultiTaskDataModule(SamplerDataModule):
    """Each training task has an env, and a part of replay, of its own. `Evaluation` plays the held-out ones.

    The env needs a method `set_task(task)`, and a list `tasks` unless one is passed here. rlkit's
    `reset_task(index)` works too. Ranks divide the training tasks. `num_envs=None` is one for each task.
    """

    env = setting(None, "a Gymnasium id, a class, a factory or its import path, of a single env.")
    tasks: list[Any] | None = fixed_setting(
        None, "whatever `set_task` takes. None is the env's own.", check=_check_tasks
    )
    held_out: float = fixed_setting(
        0.2,
        "how many tasks, from the end of the list, are never trained on; or below 1, their share. With 0, "
        "evaluation plays the training tasks.",
        low=0,
    )
    show_task: bool = fixed_setting(
        False, "append the task's numbers to a vector observation. Any other becomes a Dict with them."
    )

    def check_settings(self) -> None:
        super().check_settings()
        if self.held_out >= 1:
            checks.count("held_out, unless below 1,", self.held_out)
        if self.wait_reset:
            raise ValueError(
                "A policy that adapts would take idle steps for experience. Leave out wait_reset."
            )

    def _choose_env(self, learner: Learner, default: str) -> EnvMaker:
        trainer, maker = self.attached()[0], super()._choose_env(learner, _DEFAULT_ENV)
        self.maker, stored, maker.tasks = maker, maker.tasks, None
        tasks = self.tasks or (stored and stored.tasks) or None
        count = len(tasks) if tasks else self._probe(_count_tasks, maker, seed=0)
        held = int(self.held_out) if self.held_out >= 1 else math.ceil(self.held_out * count - 1e-9)
        if held >= count:
            raise ValueError(
                f"With {held} of {count} tasks held out, none is left to train on. Lower held_out."
            )
        training = list(range(count - held))
        self._least_envs = math.ceil(len(training) / trainer.world_size)
        if self.num_envs is not None and self.num_envs < self._least_envs:
            raise ValueError(
                f"num_envs={self.num_envs} is too few for an env per training task. Raise it to "
                f"{self._least_envs}, or leave it out."
            )
        dealt = np.roll(training, -trainer.global_rank * (self.num_envs or self._least_envs)).tolist()
        maker.tasks = TaskSet(tasks, dealt, list(range(count - held, count)) or training, self.show_task)
        return maker

    def _recommend_envs(self, by_module: int) -> int:
        return self._least_envs


def _count_tasks(maker: EnvMaker) -> int:
    lists: list[Sequence[Any]] = []
    for _ in range(2):
        with contextlib.closing(maker.make(1)) as env:
            lists.append(own_tasks(env))
    try:
        np.testing.assert_equal(lists[0], lists[1])
    except AssertionError:
        # Objects of the user's own may compare by identity.
        if pickle.dumps(lists[0]) != pickle.dumps(lists[1]):
            raise ValueError(
                "Two copies of the env list different tasks, so none could be held out. Draw them with a "
                "fixed seed, or pass the list as tasks=."
            ) from None
    return len(lists[0])
