"""The ceiling for sampling."""

import multiprocessing
import sys
import time

from benchmarks.speed.work import WORK

NUM_ENVS = WORK["ppo-cheetah"].num_envs


def bare(env, steps):
    """Two pinned loops that act in NumPy, step their envs and store nothing."""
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
