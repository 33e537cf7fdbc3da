"""`python -m benchmarks.defaults [NAME ...]`: our defaults, and Stable-Baselines3 given the same settings.

Both are scored by Stable-Baselines3's `evaluate_policy`. It exits non-zero if our mean is more than two
standard errors of the difference below theirs.
"""

import argparse
import logging
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import gymnasium
import numpy as np

from benchmarks import records
from benchmarks.learning.checking import EPISODES, QUIET, as_finished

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
    pairs = {f"{algorithm}:{env}": (algorithm, env) for algorithm in TASKS for env in TASKS[algorithm]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(pairs)}")
    parser.add_argument("--seeds", type=int, default=3, help="how many, counting from 0")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in pairs]:
        parser.error(f"no comparison {unknown[0]!r}: choose from {', '.join(pairs)}")
    if options.seeds < 2:
        parser.error("a standard error needs --seeds 2 or more")
    seeds = range(options.seeds)
    verdicts = []
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        started = {
            name: [pool.submit(score, is_ours, *pairs[name], seed) for is_ours in (1, 0) for seed in seeds]
            for name in options.names or pairs
        }
        for name in as_finished(started):
            scores = np.reshape([run.result() for run in started[name]], (2, -1))
            (ours, theirs), errors = scores.mean(1), scores.std(1, ddof=1) / np.sqrt(len(seeds))
            verdicts.append(ours >= theirs - 2 * np.hypot(*errors))
            print(f"{name}: {'ok' if verdicts[-1] else 'WORSE'}")
            for side, row, error in zip(("ours", "SB3"), scores, errors, strict=True):
                shown = ", ".join(f"{each:.4g}" for each in row)
                print(f"  {side:<5} {row.mean():.4g} ± {error:.2g} of {shown}", flush=True)
            results = {"ours": scores[0].tolist(), "theirs": scores[1].tolist(), "passes": bool(verdicts[-1])}
            records.record("defaults", name, results, ["stable-baselines3"])
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
