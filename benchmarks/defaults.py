"""`python -m benchmarks.defaults [NAME ...]`: our defaults, and Stable-Baselines3 given the same settings.

Both are scored by Stable-Baselines3's `evaluate_policy`. It exits non-zero if our mean is more than two
standard errors of the difference below theirs.
"""

import logging
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import gymnasium
import numpy as np

from benchmarks.learning.checking import EPISODES, QUIET

SEEDS = (0, 1, 2)
TASKS = {
    "PPO": {"FrozenLake-v1": 50_000, "Reacher-v5": 100_000},
    "DQN": {"FrozenLake-v1": 50_000, "MinAtar/SpaceInvaders-v1": 50_000},
    "SAC": {"InvertedPendulum-v5": 5000, "Reacher-v5": 5000},
}
# Where our defaults are not theirs.
THEIR_SETTINGS = {
    "PPO": {"n_steps": 256},
    "DQN": {"learning_rate": 5e-4, "n_steps": 5, "target_update_interval": 1000},
    "SAC": {},
}


def make_env(name):
    if not name.startswith("MinAtar"):
        return gymnasium.make(name)
    from minatar.gym import register_envs

    if name not in gymnasium.registry:
        register_envs()
    return gymnasium.wrappers.FlattenObservation(gymnasium.make(name, max_episode_steps=2000))


def score(is_ours, algorithm, env, seed):
    import stable_baselines3
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    import rl_lightning

    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    steps, make = TASKS[algorithm][env], lambda: make_env(env)
    if is_ours:
        agent = getattr(rl_lightning, f"{algorithm}Module")()
        data = rl_lightning.SamplerDataModule(make, total_steps=steps, seed=seed, sampler="serial")
        rl_lightning.Trainer(max_epochs=-1, **QUIET).fit(agent, data)
    else:
        envs = make_vec_env(make, 8 if algorithm == "PPO" else 1, seed)
        agent = getattr(stable_baselines3, algorithm)(
            "MlpPolicy", envs, seed=seed, **THEIR_SETTINGS[algorithm]
        )
        agent.learn(steps)
    return evaluate_policy(agent, make_vec_env(make, 20, seed=1000), EPISODES)[0]


def main():
    if unknown := set(sys.argv[1:]) - set(TASKS):
        sys.exit(f"{__doc__}\nThere is no {unknown.pop()!r}: choose from {', '.join(TASKS)}.")
    verdicts = []
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        started = {
            (algorithm, env): [
                [pool.submit(score, is_ours, algorithm, env, seed) for seed in SEEDS] for is_ours in (1, 0)
            ]
            for algorithm in sys.argv[1:] or TASKS
            for env in TASKS[algorithm]
        }
        for (algorithm, env), sides in started.items():
            scores = np.array([[run.result() for run in runs] for runs in sides])
            (ours, theirs), error = scores.mean(1), np.sqrt(scores.var(1, ddof=1).sum() / len(SEEDS))
            verdicts.append(ours >= theirs - 2 * error)
            print(f"{algorithm} on {env}: {'ok' if verdicts[-1] else 'WORSE'}")
            for name, row in zip(("ours", "SB3"), scores, strict=True):
                print(
                    f"  {name:<5} {row.mean():.4g} of {', '.join(f'{each:.4g}' for each in row)}", flush=True
                )
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
