"""One timed run of one library. Each gets a process of its own, and prints its result as JSON."""

import importlib
import json
import resource
import sys
import time

from benchmarks.speed import models, scaling, stored
from benchmarks.speed.bare import bare
from benchmarks.speed.memory import replay_memory
from benchmarks.speed.turns import wait_for_the_others
from benchmarks.speed.work import WARMUP_STEPS, WORK


def steady_state(work, marks):
    """From the time, the env steps and the updates at moments between two rounds."""
    start = next(mark for mark in marks if mark[1] >= work.start_up)
    seconds, steps, updates = (last - first for first, last in zip(start, marks[-1], strict=True))
    return {"rate": steps / seconds, "updates": updates / steps, "period": (start[0], marks[-1][0])}


def ours(name, steps, learns=True, compiled="auto", accelerator="cpu", num_envs=None):
    from pytorch_lightning import Callback, Trainer

    import rl_lightning

    work, marks = WORK[name], []
    if num_envs:
        work = work._replace(num_envs=num_envs, start_up=work.start_up * num_envs // work.num_envs)
    module_class = getattr(rl_lightning, f"{work.algorithm}Module")

    class Clock(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if module.env_steps >= work.start_up:
                if not marks:
                    wait_for_the_others()
                marks.append((time.perf_counter(), module.env_steps, module.updates))

    class OnlySampling(module_class):
        def learn(self, batch):
            pass

    settings, data = {"hidden_sizes": work.hidden_sizes, "compiled": compiled, **work.settings}, {}
    if work.algorithm != "PPO":
        settings["n_step"] = 1
        data = {"warmup_steps": WARMUP_STEPS, "replay_ratio": settings["batch_size"] / work.collection}
    data = rl_lightning.SamplerDataModule(
        work.env,
        num_envs=work.num_envs,
        rollout_steps=work.rollout_steps,
        total_steps=steps,
        num_workers=None if learns else 2,
        **data,
    )
    Trainer(accelerator=accelerator, devices=1, callbacks=[Clock()]).fit(
        (module_class if learns else OnlySampling)(**settings), data
    )
    return steady_state(work, marks) | {
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    }


def peer(library, name, steps, threads, subprocesses):
    import torch
    from stable_baselines3.common.callbacks import BaseCallback

    work, marks = WORK[name], []

    def mark():
        marks.append((time.perf_counter(), model.num_timesteps, _peer_updates(library, work, model)))

    class Clock(BaseCallback):
        def _on_rollout_start(self):
            if not marks and model.num_timesteps >= work.start_up:  # Counting costs time, so only twice.
                _peer_updates(library, work, model)  # Waits for JAX to finish.
                wait_for_the_others()
                mark()

        def _on_step(self):
            return True

    torch.set_num_threads(threads)
    envs = _peer_envs(work, subprocesses)
    pace = {"train_freq": work.rollout_steps, "gradient_steps": 1, "learning_starts": WARMUP_STEPS}
    model = getattr(
        importlib.import_module("sbx" if library == "SBX" else "stable_baselines3"), work.algorithm
    )(
        "CnnPolicy" if work.env.startswith("ALE/") else "MlpPolicy",
        envs,
        policy_kwargs={"net_arch": work.hidden_sizes},
        device="cpu",
        **({"n_steps": work.rollout_steps} if work.algorithm == "PPO" else pace),
        **work.settings,
    )
    model.learn(steps, callback=Clock())
    _peer_updates(library, work, model)  # Waits for JAX to finish.
    mark()
    envs.close()
    return steady_state(work, marks)


def _peer_envs(work, subprocesses):
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

    kind = SubprocVecEnv if subprocesses else DummyVecEnv
    if not work.env.startswith("ALE/"):
        return make_vec_env(work.env, work.num_envs, vec_env_cls=kind)
    # Its wrapper skips the frames, so the emulator must not.
    games = make_atari_env(f"ale_py:{work.env}", work.num_envs, env_kwargs={"frameskip": 1}, vec_env_cls=kind)
    return VecFrameStack(games, 4)


def _peer_updates(library, work, model):
    """As its optimiser has counted them."""
    if library == "SBX":
        return int((model.policy.qf_state if work.algorithm == "SAC" else model.policy.actor_state).step)
    optimizer = (model.critic if work.algorithm == "SAC" else model.policy).optimizer
    return int(next(iter(optimizer.state.values()))["step"])


if __name__ == "__main__":
    kinds = {"ours": ours, "peer": peer, "bare": bare, "memory": replay_memory}
    kinds |= {"overlap": scaling.overlap, "ranks": scaling.ranks, "serving": scaling.serving}
    kinds |= {"search": models.search, "dreamer": models.dreamer, "stored": stored.stored_memory}
    print("\n" + json.dumps(kinds[sys.argv[1]](**json.loads(sys.argv[2]))))
