"""An env that is three pure functions in torch."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from torch import Tensor

from rl_lightning.core.seeding import OwnDraws
from rl_lightning.envs.tensors.pure import PureBatch
from rl_lightning.envs.unwrapping import wrapper_chain


class TensorEnv(gymnasium.Env[Any, Any]):
    """A subclass sets the spaces of one env, and defines `initial`, `transition` and `observation`.

    Each of those works on many envs at once, a row to each, and keeps nothing on `self`. It draws with
    torch. Resets, time limits, seeds and scores are supplied. An instance is also one Gymnasium env.
    """

    max_episode_steps: int | None = None
    """An episode is truncated after this many steps. None sets no limit."""

    __batch: PureBatch | None = None
    __draws: OwnDraws

    def initial(self, n: int) -> Any:
        """The first states of `n` episodes: a tensor or a dict of tensors, each leading with `n`."""
        raise NotImplementedError(f"{type(self).__name__} must define initial(self, n).")

    def transition(self, state: Any, action: Any) -> tuple[Any, ...]:
        """The next state, the reward and `terminated`, and optionally a dict of numbers as `info`.

        `action` is in the env's own space. All but the state have the shape `[n]`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define transition(self, state, action).")

    def observation(self, state: Any) -> Any:
        """A tensor, or for a nested space the dicts and tuples of that space."""
        raise NotImplementedError(f"{type(self).__name__} must define observation(self, state).")

    def picture(self, state: Any) -> Any:
        """Optional, for films: `[height, width, 3]` bytes, from one env's state with no leading dimension."""
        raise NotImplementedError(f"{type(self).__name__} must define picture(self, state) to be drawn.")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None or self.__batch is None:
            self.__draws = OwnDraws(int(self.np_random.integers(2**63)) if seed is None else seed)
        self.__batch = self.__batch or PureBatch(self, 1)
        with self.__stepping() as batch:
            return _single(batch, batch.reset(0)[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        with self.__stepping() as batch:
            layout = batch.spec.actions
            leaves = [
                torch.tensor(np.reshape(leaf.pick(action), (1, *leaf.shape))).to(
                    torch.int64 if leaf.is_whole else torch.float32
                )
                for leaf in layout.leaves
            ]
            state, observation, reward, terminated, info = batch.advance(layout.assemble(leaves))
            observed = _single(batch, observation)
            batch.keep([part.clone() for part in state])
        truncated = 0 < batch.time_limit <= int(batch.age)
        return observed, float(reward), bool(terminated), truncated, {k: v.item() for k, v in info.items()}

    def render(self) -> Any:
        return None if self.__batch is None else self.__batch.picture()

    @contextmanager
    def __stepping(self) -> Iterator[PureBatch]:
        if self.__batch is None:
            raise gymnasium.error.ResetNeeded(
                f"Call `reset` before the first `step` of a {type(self).__name__}."
            )
        with self.__draws, torch.no_grad():
            yield self.__batch
        self.__batch.faults.raise_first()


def _single(batch: PureBatch, leaves: list[Tensor]) -> Any:
    layout = batch.spec.observations
    rows = [values[0].numpy().astype(leaf.dtype) for leaf, values in zip(layout.leaves, leaves, strict=True)]
    pairs = zip(layout.leaves, rows, strict=True)
    return layout.assemble([row if leaf.is_box else row[()] for leaf, row in pairs])


def bare_tensor_env(env: Any) -> TensorEnv | None:
    """The `TensorEnv` that `env` is, if its three functions and a time limit say all that it does."""
    *wrappers, base = wrapper_chain(env)
    if not isinstance(base, TensorEnv):
        return None
    is_overridden = type(base).step is not TensorEnv.step or type(base).reset is not TensorEnv.reset
    if is_overridden or any(
        type(each) not in (OrderEnforcing, PassiveEnvChecker, TimeLimit) for each in wrappers
    ):
        return None
    if limits := [each._max_episode_steps for each in wrappers if type(each) is TimeLimit]:
        base = copy.copy(base)
        base.max_episode_steps = min([*limits, base.max_episode_steps or limits[0]])
    return base
