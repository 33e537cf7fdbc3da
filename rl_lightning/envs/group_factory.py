"""Makes the right kind of group for an env."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gymnasium.vector import SyncVectorEnv, VectorEnv

from rl_lightning.envs.group import EnvGroup
from rl_lightning.envs.maker import EnvMaker, spec_of
from rl_lightning.envs.on_tensors import TensorGroup
from rl_lightning.envs.sharing import sole_use
from rl_lightning.envs.single import SingleEnvs
from rl_lightning.envs.tensors.env import bare_tensor_env
from rl_lightning.envs.tensors.simulators import Simulator
from rl_lightning.envs.vector import VectorEnvs


def open_envs(
    maker: EnvMaker,
    count: int,
    offset: int = 0,
    wait_reset: bool = False,
    on_progress: Callable[[], None] = lambda: None,
) -> EnvGroup:
    """`count` envs: more where that is no multiple of a vector env's width, and at most a simulator's."""
    with ExitStack() as stack:
        envs: list[Any] = []
        group: EnvGroup | None = None
        while sum(env.num_envs if isinstance(env, VectorEnv) else 1 for env in envs) < count:
            envs.append(maker.make(count, offset + len(envs)))
            if not isinstance(envs[-1], Simulator):  # Evaluation borrows that.
                stack.enter_context(sole_use(envs[-1]))
            stack.callback(envs[-1].close)
            if group := _on_tensors(maker, envs[0], count, offset):
                break
            on_progress()
            if not spec_of(envs[-1]).fits(spec_of(envs[0])):
                raise ValueError(f"One env has {spec_of(envs[0])}, but another has {spec_of(envs[-1])}.")
        group = group or _on_arrays(envs, offset, wait_reset)
        group.keep_info(maker.info, maker.info_packer)
        group.resources = stack.pop_all()
    return group


def _on_tensors(maker: EnvMaker, env: Any, count: int, offset: int) -> EnvGroup | None:
    if isinstance(env, Simulator):
        return TensorGroup(env, min(count, env.size), offset)
    pure = bare_tensor_env(env) if maker.batches_tensor_envs else None
    return None if pure is None else TensorGroup.of_copies(pure, count, offset)


def _on_arrays(envs: list[Any], offset: int, wait_reset: bool) -> EnvGroup:
    if type(envs[0]) is SyncVectorEnv:  # It is only a loop. Stepping its envs directly leaves no reset rows.
        return SingleEnvs([single for env in envs for single in env.envs], offset, wait_reset)
    return (
        VectorEnvs(envs, offset) if isinstance(envs[0], VectorEnv) else SingleEnvs(envs, offset, wait_reset)
    )
