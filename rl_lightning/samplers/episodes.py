"""Playing whole episodes, for evaluation."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rl_lightning.core.policy import Policy
from rl_lightning.envs.group import EnvGroup
from rl_lightning.samplers.acting import Acting
from rl_lightning.samplers.pulse import show_progress

_LONGEST_UNSTATED_EPISODE = 100_000


class Outcome(NamedTuple):
    score: float
    length: int
    is_capped: bool
    assessed: dict[str, float]
    """The sums of `Policy.assess`."""
    earlier_scores: list[float]
    """Those of the episodes in which the policy adapted."""
    inner_score: float


def play_episodes(
    policy: Policy,
    envs: EnvGroup,
    seeds: Sequence[int],
    cap: int | None,
    deterministic: bool,
    watch: Callable[[], None] = lambda: None,
) -> list[Outcome]:
    """One episode per seed, played in rounds of one episode per env.

    Stopping at the first N episodes to finish would favour short ones. Only the policy decides whether acting
    is compiled, so that a score does not depend on whether the run was. `watch` is called before every step.

    Only `cap` cuts an episode short. Without one, an episode that seems endless is an error.
    """
    outcomes: list[Outcome] = []
    explores, acting = policy.is_random or not deterministic, None
    longest = cap or max(_LONGEST_UNSTATED_EPISODE, 2 * envs.time_limit)
    for start in range(0, len(seeds), envs.size):
        wanted = seeds[start : start + envs.size]
        padded = [*wanted, *[wanted[-1]] * (envs.size - len(wanted))]
        envs.reset(padded)
        show_progress()
        envs.take_episodes()
        acting = acting or Acting(policy, envs, explore=explores, compiled=policy.is_always_compiled)
        acting.forget()
        show_progress()
        earlier: list[list[float]] = [[] for _ in padded]
        generators = [np.random.default_rng([seed, 1]) for seed in padded]  # Not the env's own stream.
        finished: dict[int, Outcome] = {}
        assessed: list[dict[str, float]] = [defaultdict(float) for _ in wanted]
        while pending := [index for index in range(len(wanted)) if index not in finished]:
            envs.idle = [index not in pending for index in range(envs.size)]
            if explores or policy.draws_in_evaluation:
                acting.noise[...] = [policy.draw_noise(generator, 1)[0] for generator in generators]
            watch()
            acting.act()
            envs.step(acting.action)
            show_progress()
            for name, values in acting.assess().items():
                for index in filter(envs.valid.__getitem__, pending):
                    if len(earlier[index]) == policy.adaptation_episodes:
                        assessed[index][name] += float(values[index])
            for (index, score, length), inner in zip(*envs.take_episodes(), strict=True):
                if len(earlier[index]) < policy.adaptation_episodes:
                    earlier[index].append(score)
                elif index in pending:
                    finished[index] = Outcome(score, length, False, assessed[index], earlier[index], inner)
            for index in pending:
                if (length := envs.lengths[index]) >= longest and index not in finished:
                    if cap is None:
                        raise _endless(length)
                    score, inner, _ = envs.score(index)
                    finished[index] = Outcome(score, length, True, assessed[index], earlier[index], inner)
        outcomes += [finished[index] for index in range(len(wanted))]
    return outcomes


def _endless(length: int) -> ValueError:
    return ValueError(
        f"An episode has not ended after {length:,} steps, and may never. Say how long one may last, with "
        "Evaluation(max_episode_steps=...), --evaluation.max_episode_steps, or --max_episode_steps in `play`."
    )
