"""One timed run of one library. Each gets a process of its own, and prints its result as JSON.

All do the same work: 8 envs by 256 steps, 10 epochs of minibatches of 64, and two 64 by 64 tanh networks.
"""

import json
import multiprocessing
import sys
import time

NUM_ENVS, ROLLOUT_STEPS, BATCH_SIZE, EPOCHS = 8, 256, 64, 10
COLLECTION = NUM_ENVS * ROLLOUT_STEPS
WARM_UP_COLLECTIONS = 2


def steady_state(marks, updates, steps):
    """From the times at which successive collections began or ended."""
    marks = marks[WARM_UP_COLLECTIONS:]
    return {"rate": (len(marks) - 1) * COLLECTION / (marks[-1] - marks[0]), "updates": updates / steps}


def ours(env, steps, learns=True):
    from pytorch_lightning import Callback, Trainer

    from rl_lightning import PPOModule, SamplerDataModule

    class Clock(Callback):
        def on_train_batch_end(self, *_):
            marks.append(time.perf_counter())

    class OnlySampling(PPOModule):
        def learn(self, batch):
            pass

    marks = []
    module = (PPOModule if learns else OnlySampling)(batch_size=BATCH_SIZE, n_epochs=EPOCHS)
    data = SamplerDataModule(
        env,
        num_envs=NUM_ENVS,
        rollout_steps=ROLLOUT_STEPS,
        total_steps=steps,
        num_workers=None if learns else 2,
    )
    Trainer(accelerator="cpu", callbacks=[Clock()]).fit(module, data)
    return steady_state(marks, module.updates, module.env_steps)


def peer(library, env, steps, threads, subprocesses):
    import torch
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    class Clock(BaseCallback):
        def _on_rollout_start(self):
            marks.append(time.perf_counter())

        def _on_step(self):
            return True

    if library == "SBX":
        from sbx import PPO
    else:
        from stable_baselines3 import PPO

    marks = []
    torch.set_num_threads(threads)
    envs = make_vec_env(env, NUM_ENVS, vec_env_cls=SubprocVecEnv if subprocesses else DummyVecEnv)
    model = PPO(
        "MlpPolicy",
        envs,
        n_steps=ROLLOUT_STEPS,
        batch_size=BATCH_SIZE,
        n_epochs=EPOCHS,
        policy_kwargs={"net_arch": [64, 64]},
        device="cpu",
    )
    model.learn(steps, callback=Clock())
    if library == "SBX":
        updates = int(model.policy.actor_state.step)  # Waits for JAX to finish.
    else:
        updates = int(next(iter(model.policy.optimizer.state.values()))["step"])
    marks.append(time.perf_counter())
    envs.close()
    return steady_state(marks, updates, model.num_timesteps)


def bare(env, steps):
    """The ceiling for sampling: two pinned loops that act in NumPy, step their envs and store nothing."""
    import psutil

    context = multiprocessing.get_context("spawn")
    barrier, rates = context.Barrier(2), context.SimpleQueue()
    cpus = psutil.Process().cpu_affinity()
    loops = [
        context.Process(target=_bare_loop, args=(env, steps // 2, cpus[index % len(cpus)], barrier, rates))
        for index in range(2)
    ]
    for loop in loops:
        loop.start()
    for loop in loops:
        loop.join()
    if any(loop.exitcode for loop in loops):
        sys.exit("A bare loop failed.")
    return {"rate": rates.get() + rates.get(), "updates": 0}


def _bare_loop(env_id, steps, cpu, barrier, rates):
    import gymnasium
    import numpy as np
    import psutil

    psutil.Process().cpu_affinity([cpu])
    generator = np.random.default_rng(cpu)
    envs = [gymnasium.make(env_id, disable_env_checker=True) for _ in range(NUM_ENVS // 2)]
    observations = np.array([env.reset(seed=index)[0] for index, env in enumerate(envs)], np.float32)
    sizes = [observations.shape[1], 64, 64, envs[0].action_space.shape[0]]
    layers = [
        ((generator.normal(size=(inputs, outputs)) * gain / inputs**0.5).astype("f"), np.zeros(outputs, "f"))
        for inputs, outputs, gain in zip(sizes, sizes[1:], [2**0.5, 2**0.5, 0.01], strict=False)
    ]
    noise = generator.normal(size=(steps // len(envs), len(envs), sizes[-1])).astype(np.float32)
    barrier.wait(120)
    started = time.perf_counter()
    for draw in noise:
        hidden = observations
        for weight, bias in layers[:-1]:
            hidden = np.tanh(hidden @ weight + bias)
        actions = (hidden @ layers[-1][0] + layers[-1][1] + draw).clip(-1, 1)
        for index, env in enumerate(envs):
            observation, _, terminated, truncated, _ = env.step(actions[index])
            observations[index] = env.reset()[0] if terminated or truncated else observation
    rates.put(len(noise) * len(envs) / (time.perf_counter() - started))


if __name__ == "__main__":
    result = {"ours": ours, "peer": peer, "bare": bare}[sys.argv[1]](**json.loads(sys.argv[2]))
    print("\n" + json.dumps(result))
