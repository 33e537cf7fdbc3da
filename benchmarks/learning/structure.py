"""The checks of constraints, hierarchy and partial observation."""

import gymnasium

from benchmarks.learning.checking import Check, held_out
from rl_lightning import MacroSteps


def distance_from_the_cost_limit(trainer):
    """Of an episode's mean cost, with the policy's own noise. The limit is 2."""
    scores = held_out(trainer, episodes=500, deterministic=False)
    return abs(scores["eval/info/cost"] * scores["eval/length"] - 2)


def option_length(trainer):
    return trainer.callback_metrics["train/option_length"]


def reads_of_the_useful_feature(trainer):
    """Its share of the steps, less that of the most read of the other three."""
    scores = held_out(trainer, deterministic=False)
    return scores["eval/reads/2"] - max(scores[f"eval/reads/{index}"] for index in (0, 1, 3))


def return_with_noise(trainer):
    return held_out(trainer, deterministic=False)["eval/return"]


def return_of_1000_episodes(trainer):
    return held_out(trainer, episodes=1000, num_envs=100)["eval/return"]


def taxi_with_no_planner():
    """A subgoal is one primitive action. Like the planned env, it gives no action masks."""
    taxi = gymnasium.make("Taxi-v4")
    return MacroSteps(taxi, lambda env, observation, action: [action], taxi.action_space)


UNCONSTRAINED = {"model.pid_gains": [0, 0, 0]}
AT_THE_LIMIT = {"measure": distance_from_the_cost_limit, "is_cost": True, "ablation_mark": 2}
RANDOM_OBSERVER = {"model.observer_learns": False}
# A macro-step takes under 6 primitive ones on average, so this gives the flat agent more of those.
FLAT = {"data.env": taxi_with_no_planner, "model.addons": [], "data.total_steps": 600_000}
CHECKS = {
    "constrained-ppo": [
        Check(
            "constrained-ppo-hazard",
            0.5,
            UNCONSTRAINED,
            **AT_THE_LIMIT,
            score="distance of an episode's cost from its limit",
            without="no multiplier",
        ),
        Check(
            "constrained-ppo-hazard",
            0.5,
            UNCONSTRAINED,
            **AT_THE_LIMIT,
            changes={"model.recurrent": 32},
            score="the same, with `recurrent`",
            without="no multiplier",
        ),
    ],
    "option-critic": [
        Check("option-critic-rooms", 0.95),
        Check(
            "option-critic-rooms",
            None,
            {"model.deliberation_cost": 0},
            measure=option_length,
            score="length of an option",
            without="no deliberation cost",
        ),
    ],
    "planner": [Check("a2c-planned-taxi", None, FLAT, without="no planner, and 600k steps")],
    "player-observer": [
        Check(
            "player-observer-features",
            0.9,
            RANDOM_OBSERVER,
            True,
            reads_of_the_useful_feature,
            score="share of reads of the useful feature, less the next most read",
            without="a random observer",
        ),
        Check(
            "player-observer-features",
            None,
            RANDOM_OBSERVER,
            measure=return_with_noise,
            score="return, with the policy's noise",
            without="a random observer",
        ),
    ],
    "state-inference": [
        Check(
            "ppo-inference-opponent",
            None,
            {"model.addons": [], "model.recurrent": 32},
            measure=return_of_1000_episodes,
            score="return of 1,000 episodes",
            without="recurrent PPO",
        )
    ],
    "pomdp": [
        Check(
            "recurrent-ppo-tiger",
            None,
            {"model.recurrent": False},
            measure=return_of_1000_episodes,
            score="return of 1,000 episodes",
            without="no memory",
        )
    ],
}
