"""`python -m benchmarks.published.peer [NAME ...]`: Stable-Baselines3 as the zoo runs it, on our seeds.

A score of the zoo's is that of one run. Where ours falls short, this shows what such runs are like.
"""

import argparse
import copy

import torch

from benchmarks import records
from benchmarks.learning.checking import EPISODES
from benchmarks.published.targets import ZOO
from rl_lightning.core import configs
from rl_lightning.experiments import presets

NUM_ENVS = 8
ZOO_SETTINGS = {
    "a2c-lunarlander": {"gamma": 0.995, "learning_rate": lambda left: 8.3e-4 * left, "ent_coef": 1e-5},
    "a2c-pendulum": {
        "normalize": True,
        "n_steps": 8,
        "gamma": 0.9,
        "gae_lambda": 0.9,
        "vf_coef": 0.4,
        "learning_rate": lambda left: 7e-4 * left,
        "use_sde": True,
        "policy_kwargs": {"log_std_init": -2, "ortho_init": False},
    },
}


def score(name, seed):
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    data, settings = configs.read(presets.find(name))["data"], copy.deepcopy(ZOO_SETTINGS[name])
    envs, held_out = make_vec_env(data["env"], NUM_ENVS, seed), make_vec_env(data["env"], 20, seed=1000)
    if settings.pop("normalize", False):
        envs = VecNormalize(envs, gamma=settings["gamma"])
        held_out = VecNormalize(held_out, training=False, norm_reward=False)
        held_out.obs_rms = envs.obs_rms
    algorithm = getattr(stable_baselines3, name.partition("-")[0].upper())
    agent = algorithm("MlpPolicy", envs, seed=seed, **settings)
    agent.learn(data["total_steps"])
    return float(evaluate_policy(agent, held_out, EPISODES)[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(ZOO_SETTINGS)}; all by default")
    names = parser.parse_args().names or ZOO_SETTINGS
    if unknown := [name for name in names if name not in ZOO_SETTINGS]:
        parser.error(f"no comparison {unknown[0]!r}: choose from {', '.join(ZOO_SETTINGS)}")
    torch.set_num_threads(1)
    for name in names:
        scores = [score(name, seed) for seed in range(ZOO[name].seeds)]
        print(f"{name}: {scores}; published {ZOO[name].published:g}", flush=True)
        records.record("peer", name, {"scores": scores}, ["stable-baselines3"])


if __name__ == "__main__":
    main()
