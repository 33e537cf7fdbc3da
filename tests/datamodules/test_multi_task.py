import gymnasium
import numpy as np
import pytest
import torch

from rl_lightning import MultiTaskDataModule, SACModule, load
from rl_lightning.callbacks import Evaluation, Snapshot
from tests.support.cli import cli
from tests.support.envs import Tasks
from tests.support.helpers import Collections, MemoryLogger, fit, task_data, trainer
from tests.support.modules import Subject


class Settable(Tasks):
    def set_task(self, task):
        self._label = task["pay"]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_training_task_has_an_env_and_evaluation_gets_the_others_equally(workers):
    module, logger = Subject("SACModule").module(addons=[kept := Collections()]), MemoryLogger()
    fit(module, task_data(num_workers=workers, show_task=True), Evaluation(episodes=3), logger=logger)
    assert (torch.cat(kept.seen)["observation"][..., [0, 3]] == torch.tensor([[10], [11], [12]])).all()
    assert logger.series("eval/return")[60] == 3 * 13.5


def test_tasks_can_be_given_and_stay_with_a_checkpoint(capsys):
    kept = Collections()
    fit(
        Subject("SACModule").module(addons=[kept]),
        task_data(Settable, tasks=[{"pay": 1}, {"pay": 2}], held_out=0),
    )
    assert kept.seen[0]["reward"][0].tolist() == [1, 2]
    data = task_data("rl_lightning/ActionSign-v0", tasks=[1, 1, 0], held_out=1, show_task=True)
    fit(Subject("SACModule").module(), data, Snapshot(dirpath="run"))
    cli("play run --episodes 1 --seed 0")
    scores = trainer().test(
        load("run/last.ckpt"), MultiTaskDataModule(held_out=1, show_task=True), verbose=False
    )
    assert "length 20" in capsys.readouterr().out and scores[0]["eval/length"] == 20


class Drawn(Tasks):
    def __init__(self):
        super().__init__()
        self.tasks = np.random.rand(5)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"env": "Pendulum-v1"}, "PendulumEnv has no task list. It must provide a list `tasks`"),
        ({"env": "Pendulum-v1", "tasks": [1, 2, 3]}, "must provide a method `set_task"),
        ({"env": Drawn}, "list different tasks"),
        ({"env": lambda: gymnasium.vector.SyncVectorEnv([Tasks])}, "Pass a single env"),
        ({"held_out": 5}, "none is left to train on"),
        ({"num_envs": 2}, "Raise it to 3"),
        ({"env": Settable, "tasks": [{"pay": "a"}] * 3, "show_task": True}, "show_task needs tasks that are"),
    ],
)
def test_an_unworkable_task_set_is_refused_at_setup(settings, problem):
    with pytest.raises(ValueError, match=problem):
        fit(SACModule(), task_data(**settings), limit_train_batches=0)
