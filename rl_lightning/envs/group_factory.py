"""Makes the right kind of group for an env."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gymnasium.vector import SyncVectorEnv, VectorEnv

from rl_lightning.envs.group import EnvGroup
from rl_lightning.envs.maker import EnvMaker, spec_of
from rl_lightning.envs.sharing import sole_use
from rl_lightning.envs.single import SingleEnvs
from rl_lightning.envs.vector import VectorEnvs


def open_envs(
    maker: EnvMaker,
    count: int,
    offset: int = 0,
    wait_reset: bool = False,
    on_progress: Callable[[], None] = lambda: None,
) -> EnvGroup:
    """At least `count` envs: more only where `count` is no multiple of a vector env's width."""
    with ExitStack() as stack:
        envs: list[Any] = []
        while sum(env.num_envs if isinstance(env, VectorEnv) else 1 for env in envs) < count:
            envs.append(maker.make(count, offset + len(envs)))
            stack.enter_context(sole_use(envs[-1]))
            stack.callback(envs[-1].close)
            on_progress()
            if not spec_of(envs[-1]).fits(spec_of(envs[0])):
                raise ValueError(f"One env has {spec_of(envs[0])}, but another has {spec_of(envs[-1])}.")
        if type(envs[0]) is SyncVectorEnv:
            # It is only a loop. Stepping its envs directly leaves no reset rows.
            group: EnvGroup = SingleEnvs([single for env in envs for single in env.envs], offset, wait_reset)
        elif isinstance(envs[0], VectorEnv):
            group = VectorEnvs(envs, offset)
        else:
            group = SingleEnvs(envs, offset, wait_reset)
        group.keep_info(maker.info, maker.info_packer)
        group.resources = stack.pop_all()
    return group
