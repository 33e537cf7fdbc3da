"""The published scores, and how ours are set beside them."""

from statistics import fmean, stdev
from typing import NamedTuple

from benchmarks import records


class Target(NamedTuple):
    published: float
    source: str = ""
    mark: float | None = None
    """What our mean must reach. None goes by the published score and our standard error."""
    preset: str | None = None
    """None is the target's name."""
    settings: dict | None = None
    evaluation: dict | None = None
    """How the final policy is scored. None takes the training return instead."""
    cost_limit: float | None = None
    seeds: int = 3
    """1 where a run takes over 20 minutes, or repeats another in a different way."""


HELD_OUT = {"episodes": 100, "num_envs": 100}
FEW_HELD_OUT = {"episodes": 10, "num_envs": 2}
ON_RAY = {
    "data.sampler": "ray",
    "data.num_workers": 1,
    "trainer.callbacks": [{"class_path": "rl_lightning.callbacks.AsyncThrottle"}],
}
_ZOO_SCORES = {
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
ZOO = {name: Target(score, evaluation=HELD_OUT) for name, score in _ZOO_SCORES.items()}
CLEANRL = {
    env: Target(score, preset="ppo-hopper", settings={"data.env": env})
    for env, score in {"Hopper-v5": 2383, "HalfCheetah-v5": 1443, "Walker2d-v5": 2288}.items()
}
SYSTEMS = {
    "ppo-pong": Target(20.4, "CleanRL, at 10M", 15, seeds=1),
    # Within CleanRL's spread over seeds, or 5% if that is more.
    "sac-halfcheetah": Target(9635, "CleanRL", 9635 - 1424, seeds=1),
    "td3-halfcheetah": Target(9583, "CleanRL", round(0.95 * 9583), seeds=1),
    "categorical-dqn-acrobot": Target(-87.7, "CleanRL, at 500k", -100),
    "her-fetch-reach": Target(-1.66, "the zoo, with TQC", -3, evaluation={"episodes": 100, "num_envs": 10}),
    "constrained-ppo-hopper": Target(
        1713,
        "OmniSafe, at 10M",
        1500,
        evaluation={"episodes": 50, "num_envs": 10, "deterministic": False},
        cost_limit=25,
    ),
    "dreamer-dmc-state": Target(788, "DreamerV3", 700, evaluation=FEW_HELD_OUT, seeds=1),
    "dreamer-walker-walk": Target(
        799,
        "DreamerV3",
        700,
        "dreamer-dmc-state",
        {"data.env": "dm_control/walker-walk-v0"},
        FEW_HELD_OUT,
        seeds=1,
    ),
    "muzero-lunarlander": Target(270, "model-based-rl", 200, evaluation=HELD_OUT),
    "muzero-on-ray": Target(270, "model-based-rl", 200, "muzero-lunarlander", ON_RAY, HELD_OUT, seeds=1),
    "mappo-foraging": Target(
        1.0,
        "Papoudakis et al., within 20M",
        0.95,
        evaluation={"episodes": 200, "num_envs": 20, "deterministic": False},
    ),
    "rad-sac-dmc": Target(805, "CURL", 500, evaluation=FEW_HELD_OUT, seeds=1),
    "atc-sac-dmc": Target(805, "CURL", 500, evaluation=FEW_HELD_OUT, seeds=1),
}
_MINATAR_SCORES = {"Breakout": 10, "Asterix": 17, "SpaceInvaders": 44}
SYSTEMS |= {
    f"pqn-{game.lower()}": Target(
        score, "MinAtar's DQN, at 5M", score, "pqn-minatar", {"data.env": f"MinAtar/{game}-v0"}
    )
    for game, score in _MINATAR_SCORES.items()
}
# The mark is for the mean of the four.
STATE_CONTROL_MARK = 570
_XQC_SCORES = {"cheetah-run": 722, "walker-run": 661, "finger-spin": 637, "quadruped-walk": 609}
STATE_CONTROL = {
    task: Target(score, "XQC", None, "state-control", {"data.env": f"dm_control/{task}-v0"}, FEW_HELD_OUT)
    for task, score in _XQC_SCORES.items()
}
TARGETS = ZOO | CLEANRL | SYSTEMS | STATE_CONTROL
# A learning check scores these presets in the same way, and a preset has one set of scores.
CHECKED = {
    "ppo-cartpole": "ppo",
    "a2c-cartpole": "a2c",
    "sac-pendulum": "sac",
    "td3-pendulum": "td3",
    "ddpg-pendulum": "ddpg",
}
HOLDS = ("at the mark or better", "level or better")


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


def verdict(name, scores, costs=None):
    target = TARGETS[name]
    if target.mark is not None:
        is_safe = target.cost_limit is None or fmean(costs) < target.cost_limit
        return "at the mark or better" if is_safe and fmean(scores) >= target.mark else "BELOW"
    shortfall = target.published - fmean(scores)
    if shortfall <= 0.05 * abs(target.published):
        return "level or better"
    return "lower, within the noise" if shortfall <= 2 * standard_error(scores) else "BELOW"


def state_control_mean(entries):
    """None until all four have been measured."""
    if entries.keys() >= STATE_CONTROL.keys():
        return fmean(fmean(entries[name]["results"]["scores"]) for name in STATE_CONTROL)
    return None
