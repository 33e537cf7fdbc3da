import copy
import gc
import math
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger
from torch import nn

from rl_lightning import Addon, MultiTaskDataModule, PPOModule, SamplerDataModule
from tests.support.envs import Arms, Tasks


def trainer(*callbacks, **flags):
    quiet = {
        "accelerator": "cpu",
        "logger": False,
        "max_epochs": -1,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
    }
    return Trainer(callbacks=list(callbacks), **quiet | flags)


def small_ppo(module_class=PPOModule, **settings):
    return module_class(**{"n_epochs": 2, "batch_size": 16, "hidden_sizes": [8]} | settings)


def small_data(env="CartPole-v1", **settings):
    defaults = {"num_envs": 2, "rollout_steps": 16, "total_steps": 64, "seed": 0}
    return SamplerDataModule(env, **defaults | settings)


def fit(module=None, data=None, *callbacks, **flags):
    module = small_ppo() if module is None else module
    trainer(*callbacks, **flags).fit(module, data or small_data())
    return module


def collect(env, module=None, **settings):
    """The batches of a short run, joined along time."""
    seen = Batches()
    fit(module, small_data(env, **settings), seen)
    return torch.cat(seen.batches)


def planned(module, data, *callbacks):
    """The `SamplingPlan` of a run, which is not trained."""

    class Look(Callback):
        def on_fit_start(self, trainer, module):
            self.plan = data._sampling

    fit(module, data, look := Look(), *callbacks, limit_train_batches=0)
    return look.plan


class Batches(Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch)


class LastValue(Callback):
    """What a setting was in the last training step."""

    def __init__(self, name):
        self.name = name

    def on_train_batch_end(self, trainer, module, *_):
        self.value = float(getattr(module, self.name))


class KeepReplay(Callback):
    def on_train_end(self, trainer, module):
        self.replay = trainer.datamodule.train_dataloader().replay


class MemoryLogger(Logger):
    name, version = "memory", 0

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, params):
        self.hyperparameters = dict(params)

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def series(self, name):
        return {step: row[name] for step, row in self.rows if name in row}


class NormEncoder(nn.Sequential):
    def __init__(self, space, width=8):
        super().__init__(
            nn.Linear(math.prod(space.shape), width, bias=False), nn.BatchNorm1d(width), nn.ReLU()
        )

    def forward(self, observation):
        return super().forward(observation.flatten(1))


def tensors(module):
    return {name: value.clone() for name, value in module.state_dict().items() if torch.is_tensor(value)}


def are_identical(first, second):
    first, second = (each if isinstance(each, dict) else tensors(each) for each in (first, second))
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def write_script(source, name="script.py"):
    Path(name).write_text(textwrap.dedent(source))
    return [sys.executable, name]


def run_script(source, *arguments, **environment):
    """In a new process, with no `__main__` guard unless the script has one. Returns what it printed."""
    command = [*write_script(source), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, env=os.environ | environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def leftovers():
    """Child processes and shared memory that this process still has."""
    gc.collect()
    children = psutil.Process().children(recursive=True)
    mapped = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:rl_lightning" in line
    ]
    return [child.cmdline() for child in children if not is_a_library_helper(child)] + mapped


def is_a_library_helper(process):
    """Python keeps its resource tracker and fork server for good, and torch 2.8 what names stack frames."""
    command = process.cmdline()
    if "multiprocessing.forkserver" in " ".join(command):
        return process.parent().cmdline() != command  # What it forks has the same command line.
    return "resource_tracker" in " ".join(command) or command[:1] == ["addr2line"]


def workers():
    own = psutil.Process()
    return [
        each
        for each in own.children()
        if each.cmdline() == own.cmdline() or "worker_main" in str(each.cmdline())
    ]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


class Watch(Callback):
    def on_train_start(self, trainer, module):
        self.start = tensors(module)
        self.optimizers = copy.deepcopy([each.state_dict()["state"] for each in trainer.optimizers])

    def on_train_end(self, trainer, module):
        self.is_compiled = all(update.is_compiled for update in module.active_updates)


class Scaled(Addon):
    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = scale

    def build(self, spec, feature_size):
        self.layer = nn.Linear(feature_size, 1)


class Send(Callback):
    """To this process, in the middle of the training step that starts at an env step."""

    def __init__(self, number, at):
        self.number, self.at = number, at

    def on_train_batch_start(self, trainer, module, *_):
        if module.env_steps == self.at:
            os.kill(os.getpid(), self.number)


class Collections(Addon):
    def __init__(self):
        super().__init__()
        self.seen = []

    def transform_collection(self, batch):
        self.seen.append(batch.clone())
        return batch


def task_data(env=Tasks, **settings):
    usual = {"held_out": 2, "total_steps": 60, "warmup_steps": 12, "replay_ratio": 2, "seed": 0}
    return MultiTaskDataModule(env, **usual | settings)


def arms_data(pays, ends=True, total_steps=1000, **settings):
    return SamplerDataModule(lambda: Arms(pays, ends), total_steps=total_steps, seed=0, **settings)
