"""The published scores, and how ours are set beside them."""

from statistics import fmean, stdev

from benchmarks import records

ZOO = {
    "ppo-cartpole": 500,
    "ppo-acrobot": -73.5,
    "ppo-mountaincar": -110.4,
    "ppo-lunarlander": 242,
    "ppo-pendulum": -172,
    "a2c-cartpole": 500,
    "a2c-acrobot": -83.4,
    "a2c-mountaincar": -111.3,
    "a2c-lunarlander": 156,
    "a2c-pendulum": -163,
    "dqn-cartpole-50k": 500,
    "dqn-acrobot": -76.6,
    "dqn-mountaincar": -100.8,
    "dqn-lunarlander": 154,
    "sac-pendulum": -157,
    "td3-pendulum": -152,
    "ddpg-pendulum": -152,
    "recurrent-ppo-cartpole": 500,
}
CLEANRL = {"Hopper-v5": 2383, "HalfCheetah-v5": 1443, "Walker2d-v5": 2288}
# A learning check scores these presets in the same way, and a preset has one set of scores.
CHECKED = {
    "ppo-cartpole": "ppo",
    "a2c-cartpole": "a2c",
    "sac-pendulum": "sac",
    "td3-pendulum": "td3",
    "ddpg-pendulum": "ddpg",
}


def entries():
    """The records of this benchmark, with those that it takes from the learning checks."""
    learning = records.read("learning")
    return records.read("published") | {
        preset: learning[check] | {"results": {"scores": learning[check]["results"][0]["system"]}}
        for preset, check in CHECKED.items()
        if check in learning
    }


def standard_error(scores):
    return stdev(scores) / len(scores) ** 0.5


def verdict(name, scores):
    published = (ZOO | CLEANRL)[name]
    shortfall = published - fmean(scores)
    if shortfall <= 0.05 * abs(published):
        return "level or better"
    return "lower, within the noise" if shortfall <= 2 * standard_error(scores) else "BELOW"
