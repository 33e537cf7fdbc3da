"""`python -m benchmarks.published.peer`: Stable-Baselines3 with the zoo's settings, on our seeds and envs.

A score of the zoo's is that of one run. Where ours falls short, this shows what such runs are like.
"""

import torch

from benchmarks import records
from benchmarks.learning.checking import EPISODES
from benchmarks.published.targets import ZOO
from rl_lightning.core import configs
from rl_lightning.experiments import presets

# The number of envs, and the other settings.
ZOO_SETTINGS = {
    "a2c-lunarlander": (8, {"gamma": 0.995, "learning_rate": lambda left: 8.3e-4 * left, "ent_coef": 1e-5}),
}


def score(name, seed):
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    data, (count, settings) = configs.read(presets.find(name))["data"], ZOO_SETTINGS[name]
    algorithm = getattr(stable_baselines3, name.partition("-")[0].upper())
    agent = algorithm("MlpPolicy", make_vec_env(data["env"], count, seed), seed=seed, **settings)
    agent.learn(data["total_steps"])
    return float(evaluate_policy(agent, make_vec_env(data["env"], 20, seed=1000), EPISODES)[0])


def main():
    torch.set_num_threads(1)
    for name in ZOO_SETTINGS:
        scores = [score(name, seed) for seed in range(ZOO[name].seeds)]
        print(f"{name}: {scores}; published {ZOO[name].published:g}", flush=True)
        records.record("peer", name, {"scores": scores}, ["stable-baselines3"])


if __name__ == "__main__":
    main()
