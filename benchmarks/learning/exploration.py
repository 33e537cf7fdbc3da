"""The checks of exploration, skills and meta-learning."""

import functools

import numpy as np
import torch

from benchmarks.learning.checking import EPISODES, Check, held_out
from rl_lightning.envs.tasks import Cross, HiddenGoal, Plane


def play(module, env, state=None, reward=0.0, **settings):
    """One episode: the places that it reached, its return, and what the next `predict` is to be given."""
    observation, places, total = env.reset()[0], [], 0.0
    while True:
        action, state = module.predict(observation, state, not places, reward=reward, **settings)
        observation, reward, _, is_over, _ = env.step(action)
        places.append(observation)
        total += reward
        if is_over:
            return np.array(places), total, (state, reward)


def skills_told_apart(trainer):
    """From the second half of fresh episodes, with the policy's own noise. Chance is a quarter."""
    module, skills = trainer.lightning_module, np.arange(EPISODES) % 4
    places = np.stack([play(module, Plane(), skill=skill, deterministic=False)[0][10:] for skill in skills])
    return (module.discriminator(torch.tensor(places)).argmax(-1).numpy() == skills[:, None]).mean()


def distance_from_the_target(trainer):
    """The total variation between visits and the target, over 8 x 8 cells, in 200 episodes with noise."""
    places = [play(trainer.lightning_module, Cross(), deterministic=False)[0] for _ in range(2 * EPISODES)]
    grid = np.stack(np.meshgrid(*[np.linspace(-0.999, 0.999, 400)] * 2), -1).reshape(-1, 2)
    density = (np.abs(grid).min(1) < 0.125) * np.exp(-3.0 * (np.abs(grid).max(1) < 0.5))
    visits, target = (
        np.histogramdd(points, 8, [(-1, 1)] * 2, weights=weights)[0]
        for points, weights in ((np.concatenate(places), None), (grid, density))
    )
    return np.abs(visits / visits.sum() - target / target.sum()).sum() / 2


def return_before_adapting(trainer):
    return held_out(trainer)["eval/first_return"]


def return_with_another_tasks_context(trainer):
    module, env, returns = trainer.lightning_module, HiddenGoal(), []
    for own, other in zip(env.tasks[-10:], np.roll(env.tasks[-10:], 1, 0), strict=True):
        env.set_task(other)
        carried = ()
        for _ in range(module.adaptation_episodes):
            carried = play(module, env, *carried, deterministic=False)[2]
        env.set_task(own)
        returns.append(play(module, env, *carried)[1])
    return np.mean(returns)


PLAIN_SAC = {"model.density_coef": 0, "model.skill_coef": 0, "model.n_skills": 1, "model.history": 0}
MATCHING = {"measure": distance_from_the_target, "is_cost": True}
# A policy that knows the goal gets -2.8, and one that stays put -16.
ADAPTING = functools.partial(Check, "pearl-goals", -8, ablation_mark=-15)
CHECKS = {
    "rnd": [Check("ppo-rnd-lock", 1, {"addon.coef": 0}, ablation_mark=0.01, without="no bonus")],
    "diayn": [
        Check(
            "diayn-plane",
            0.9,
            {"model.skill_coef": 0},
            True,
            skills_told_apart,
            ablation_mark=0.4,
            score="how often four skills are told apart",
            without="no skill reward",
        )
    ],
    "smm": [
        Check(
            "smm-cross", None, PLAIN_SAC, **MATCHING, score="total variation from the target", without="SAC"
        ),
        Check(
            "smm-cross",
            None,
            PLAIN_SAC,
            **MATCHING,
            changes={"model.density": "vae"},
            score="the same, with a VAE for the histogram",
            without="SAC",
        ),
    ],
    "meta-sac": [
        Check(
            "meta-sac-sign",
            -2.5,
            {"data.show_task": False},
            score="return on held-out tasks",
            without="the task not shown",
        )
    ],
    "pearl": [
        ADAPTING(
            return_before_adapting,
            score="return on held-out goals, after two episodes",
            without="before adapting",
        ),
        ADAPTING(return_with_another_tasks_context, score="the same", without="another task's context"),
        ADAPTING(
            return_with_another_tasks_context,
            changes={"model.explorer": True},
            score="the same, with `explorer`",
            without="another task's context",
        ),
        ADAPTING(
            return_with_another_tasks_context,
            changes={"model.recurrent": 32},
            score="the same, with `recurrent`",
            without="another task's context",
        ),
    ],
}
