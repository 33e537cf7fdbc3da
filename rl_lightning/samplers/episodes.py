"""Playing whole episodes, for evaluation."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rl_lightning.core.policy import Policy
from rl_lightning.envs.group import EnvGroup
from rl_lightning.samplers.acting import Acting


class Outcome(NamedTuple):
    score: float
    length: int
    is_capped: bool
    assessed: dict[str, float]
    """The sums of `Policy.assess`."""
    earlier_scores: list[float]
    """Those of the episodes in which the policy adapted."""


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
    """
    outcomes: list[Outcome] = []
    explores, acting = policy.is_random or not deterministic, None
    for start in range(0, len(seeds), envs.size):
        wanted = seeds[start : start + envs.size]
        padded = [*wanted, *[wanted[-1]] * (envs.size - len(wanted))]
        envs.reset(padded)
        envs.episodes.clear()
        acting = acting or Acting(policy, envs, explore=explores, compiled=policy.is_always_compiled)
        acting.forget()
        earlier: list[list[float]] = [[] for _ in padded]
        generators = [np.random.default_rng([seed, 1]) for seed in padded]  # Not the env's own stream.
        finished: dict[int, tuple[float, int, bool]] = {}
        assessed: list[dict[str, float]] = [defaultdict(float) for _ in wanted]
        while pending := [index for index in range(len(wanted)) if index not in finished]:
            envs.idle = [index not in pending for index in range(envs.size)]
            if explores or policy.draws_in_evaluation:
                acting.noise[...] = [policy.draw_noise(generator, 1)[0] for generator in generators]
            watch()
            acting.act()
            envs.step(acting.action)
            for name, values in acting.assess().items():
                for index in filter(envs.valid.__getitem__, pending):
                    if len(earlier[index]) == policy.adaptation_episodes:
                        assessed[index][name] += float(values[index])
            for index, score, length in envs.episodes:
                if len(earlier[index]) < policy.adaptation_episodes:
                    earlier[index].append(score)
                else:
                    finished.setdefault(index, (score, length, False))
            envs.episodes.clear()
            for index in pending:
                if cap is not None and envs.lengths[index] >= cap:
                    finished.setdefault(index, (envs.score(index), envs.lengths[index], True))
        outcomes += [Outcome(*finished[index], sums, earlier[index]) for index, sums in enumerate(assessed)]
    return outcomes
