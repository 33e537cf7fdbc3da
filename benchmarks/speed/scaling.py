"""Our own runs against each other: asynchronous, on two ranks, and with the two batched samplers."""

import os
import sys
import time

import gymnasium
import numpy as np

from benchmarks.speed.work import WARMUP_STEPS, WORK


class Costly(gymnasium.Wrapper):
    """Pendulum, with some seconds added to every step: of sleep, or of this thread's own CPU time."""

    def __init__(self, seconds, sleeps=False):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.seconds, self.sleeps = seconds, sleeps

    def step(self, action):
        end = time.thread_time() + self.seconds
        if self.sleeps:
            time.sleep(self.seconds)
        while not self.sleeps and time.thread_time() < end:
            pass
        return self.env.step(action)


def measure(module, data, start_up, *callbacks, **flags):
    """Rates after `start_up` env steps, and the seconds that sampling and learning took per step."""
    from pytorch_lightning import Callback, Trainer

    marks, shares = [], []

    class Clock(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if module.env_steps >= start_up:
                marks.append((time.perf_counter(), module.env_steps, module.updates))

        def on_train_epoch_end(self, trainer, module):
            shares[:] = (
                float(trainer.callback_metrics[f"time/{name}_share"]) for name in ("sampling", "learning")
            )

    trainer = Trainer(accelerator="cpu", callbacks=[Clock(), *callbacks], **flags)
    trainer.fit(module, data)
    if not trainer.is_global_zero:
        sys.exit()
    seconds, steps, updates = np.subtract(marks[-1], marks[0]).tolist()
    return {"rate": steps / seconds, "updates": updates / steps * trainer.world_size, "shares": shares}


def overlap(env_seconds, is_async, steps):
    """SAC as in `sac-pendulum`, with one thread for its update."""
    import torch

    from rl_lightning import SACModule, SamplerDataModule
    from rl_lightning.callbacks import AsyncThrottle

    torch.set_num_threads(1)
    pace = {"total_steps": steps, "steps_per_epoch": steps // 2, "warmup_steps": WARMUP_STEPS}
    data = SamplerDataModule(Costly, env_kwargs={"seconds": env_seconds}, **pace)
    return measure(SACModule(compiled=True), data, 256, *[AsyncThrottle()] * is_async)


def ranks(count, collections):
    """`ppo-cheetah` for each rank, on one core each, with minibatches of 1024."""
    import psutil
    import torch

    from rl_lightning import PPOModule, SamplerDataModule

    if "LOCAL_RANK" not in os.environ:
        psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:count])
    torch.set_num_threads(1)
    work = WORK["ppo-cheetah"]
    collection = count * work.collection
    data = SamplerDataModule(
        work.env,
        num_envs=work.num_envs,
        rollout_steps=work.rollout_steps,
        total_steps=collections * collection,
        steps_per_epoch=10 * collection,
        sampler="serial",
    )
    module = PPOModule(**work.settings | {"batch_size": 1024, "compiled": True})
    return measure(module, data, 2 * collection, devices=count, strategy="ddp" if count > 1 else "auto")


def serving(sampler, env_seconds):
    """No learning. 64 envs that sleep, in 4 workers, and an actor large enough that acting takes time."""
    import torch

    from rl_lightning import PPOModule, SamplerDataModule

    class OnlySampling(PPOModule):
        def learn(self, batch):
            pass

    torch.set_num_threads(1)
    data = SamplerDataModule(
        Costly,
        env_kwargs={"seconds": env_seconds, "sleeps": True},
        num_envs=64,
        rollout_steps=32,
        total_steps=30_720,
        sampler=sampler,
        num_workers=4,
    )
    return measure(
        OnlySampling(hidden_sizes=[1024] * 4, compiled=False), data, 2048, enable_checkpointing=False
    )
