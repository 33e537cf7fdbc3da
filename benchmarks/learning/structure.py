"""The checks of constraints, hierarchy and partial observation."""

import numpy as np

from benchmarks.learning.checking import Check, held_out, return_with_noise
from rl_lightning import ConstrainedPPOModule, PPOModule


class KeepsCosts(ConstrainedPPOModule):
    """Keeps the mean cost of each rollout's episodes."""

    def on_fit_start(self):
        super().on_fit_start()
        self.costs = []

    def prepare_rollout(self, batch):
        batch = super().prepare_rollout(batch)
        self.costs.append(self.step_metrics["train/cost"])
        return batch


def overshoot(trainer):
    """How far the worst 10 rollouts in a row are above the limit."""
    module = trainer.lightning_module
    return np.convolve(module.costs, np.ones(10) / 10, "valid").max() - module.cost_limit


def distance_from_the_cost_limit(trainer):
    """Of an episode's mean cost, with the policy's own noise. The limit is 2."""
    scores = held_out(trainer, episodes=500, deterministic=False)
    return abs(scores["eval/info/cost"] * scores["eval/length"] - 2)


def option_length_if_solved(trainer):
    is_solved = held_out(trainer)["eval/return"] >= 0.95
    return trainer.callback_metrics["train/option_length"] * is_solved


def reads_of_the_useful_feature(trainer):
    """Its share of the steps, less that of the most read of the other three."""
    scores = held_out(trainer, deterministic=False)
    return scores["eval/reads/2"] - max(scores[f"eval/reads/{index}"] for index in (0, 1, 3))


def return_of_1000_episodes(trainer):
    return held_out(trainer, episodes=1000, num_envs=100)["eval/return"]


def plain_ppo(deliberation_cost, option_epsilon, **settings):
    return PPOModule(**settings)


KEEPING_COSTS = {"model": KeepsCosts}
UNCONSTRAINED = {"model.pid_gains": [0, 0, 0]}
AT_THE_LIMIT = {"measure": distance_from_the_cost_limit, "is_cost": True, "ablation_mark": 2}
NO_DELIBERATION = {"model.deliberation_cost": 0}
RANDOM_OBSERVER = {"model.observer_learns": False}
# The planner's 12k macro-steps come to about 300k primitive ones.
FLAT = {"data.env": "rl_lightning/LargeTaxi-v0", "model.addons": [], "data.total_steps": 600_000}
CHECKS = {
    "constrained-ppo": [
        Check(
            "constrained-ppo-hazard",
            0.5,
            UNCONSTRAINED,
            **AT_THE_LIMIT,
            changes=KEEPING_COSTS,
            score="distance of an episode's cost from its limit",
            without="no multiplier",
        ),
        Check(
            "constrained-ppo-hazard",
            None,
            {"model.pid_gains": [0, 0.005, 0]},
            measure=overshoot,
            changes=KEEPING_COSTS,
            is_cost=True,
            score="overshoot of the cost in training",
            without="the integral term alone",
        ),
        # The shortest way round the hazard earns about -12, and stopping before it -33.
        Check(
            "constrained-ppo-hazard",
            -14,
            UNCONSTRAINED | {"model.initial_multiplier": 100},
            measure=return_with_noise,
            changes=KEEPING_COSTS,
            score="return, with the policy's noise",
            without="a fixed multiplier of 100",
        ),
    ],
    "option-critic": [
        # Only an option that is chosen on the cue, and kept to the end, can carry the cue there.
        Check("option-critic-recall", 0.95, {"model": plain_ppo}, without="plain PPO"),
        Check("option-critic-recall", 0.95, NO_DELIBERATION, without="no deliberation cost"),
        Check(
            "option-critic-rooms",
            None,
            NO_DELIBERATION,
            measure=option_length_if_solved,
            score="length of an option, or 0 if the return is under 0.95",
            without="no deliberation cost",
        ),
    ],
    "planner": [
        Check(
            "a2c-planned-large-taxi",
            -40,
            FLAT,
            measure=return_with_noise,
            score="return, with the policy's noise",
            without="no planner, with action masks and twice the primitive steps",
        )
    ],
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
        # The reward comes two rollouts after the evidence, which its gradient therefore never reaches.
        Check(
            "ppo-inference-opponent",
            0.3,
            {"model.addons": [], "model.recurrent": 32, "data.total_steps": 600_000},
            measure=return_of_1000_episodes,
            score="return of 1,000 episodes",
            without="recurrent PPO, with four times the steps",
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
LONG_CHECKS = {
    "constrained-ppo-lstm": [
        Check(
            "constrained-ppo-hazard",
            0.5,
            UNCONSTRAINED,
            **AT_THE_LIMIT,
            changes={"model.recurrent": 32},
            score="distance of an episode's cost from its limit, with `recurrent`",
            without="no multiplier",
        )
    ]
}
