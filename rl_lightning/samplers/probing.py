"""A few random steps in an env, to learn what its spaces do not say."""

import contextlib

import numpy as np
import torch

from rl_lightning.core.arrays import Key
from rl_lightning.core.specs import Spec
from rl_lightning.data.replay.stacks import Stack, find_stack
from rl_lightning.envs.group import EnvGroup
from rl_lightning.envs.group_factory import open_envs
from rl_lightning.envs.maker import EnvMaker
from rl_lightning.nn.heads import ActionHead

_MOST_STEPS = 256
_CONVINCING_CHANGES = 8


def may_hold_stacks(spec: Spec) -> bool:
    return any(len(leaf.shape) >= 2 for leaf in spec.observations.leaves)


def find_stacks(maker: EnvMaker, seed: int) -> dict[Key, Stack]:
    """The observations that are stacks of frames."""
    generator = np.random.default_rng(seed)
    with contextlib.closing(open_envs(maker, 1)) as envs:
        envs.reset(range(seed, seed + envs.size))
        leaves = envs.spec.observations.leaves
        changes: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {
            index: [] for index, leaf in enumerate(leaves) if len(leaf.shape) >= 2
        }
        for _ in range(_MOST_STEPS):
            before = [leaf[0].copy() for leaf in envs.observation]
            _step_at_random(envs, generator)
            if envs.valid[0] and not (envs.terminated[0] or envs.truncated[0]):
                for index, pairs in changes.items():
                    if not np.array_equal(before[index], after := envs.next_observation[index][0]):
                        pairs.append((before[index], after.copy()))
            changes = {index: pairs[:_CONVINCING_CHANGES] for index, pairs in changes.items()}
            if all(len(pairs) == _CONVINCING_CHANGES for pairs in changes.values()):
                break
    found = {("observation", *leaves[index].key): find_stack(pairs) for index, pairs in changes.items()}
    return {key: stack for key, stack in found.items() if stack is not None}


def find_missing_info(maker: EnvMaker, seed: int) -> str | None:
    """The first of the maker's `info` keys that a step does not give as a number."""
    with contextlib.closing(open_envs(maker, 1)) as envs:
        envs.keep_info(())
        envs.reset(range(seed, seed + envs.size))
        _step_at_random(envs, np.random.default_rng(seed))
        given = envs.info.take()
    return next((name for name in maker.info if name not in given), None)


def _step_at_random(envs: EnvGroup, generator: np.random.Generator) -> None:
    head = ActionHead(envs.spec.actions).requires_grad_(False)
    any_allowed = head(torch.zeros(envs.size, head.size), torch.from_numpy(envs.action_mask))
    action = any_allowed.sample(torch.from_numpy(head.draw_noise(generator, envs.size)).float())
    envs.step([leaf.numpy() for leaf in envs.spec.actions.unnest(action)])
