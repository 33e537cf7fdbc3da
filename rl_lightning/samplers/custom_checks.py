"""Checks what a user's sampler returns, since a wrong array would otherwise be learnt from."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from rl_lightning.core import checks
from rl_lightning.core.arrays import Forms, Key
from rl_lightning.core.contracts import PACKED_INFO, Statistics
from rl_lightning.core.specs import Spec
from rl_lightning.samplers.base import Block

Value = TypeVar("Value")

_OUTCOMES = ("reward", "terminated", "truncated", "next_observation", "next_action_mask", "info")


def field_names(by_key: Mapping[Key, Value]) -> dict[str, Value]:
    return {"/".join(key): value for key, value in by_key.items()}


class BlockChecker:
    """It follows each env from one collection to the next.

    Args:
        name: the sampler's, for error messages.
    """

    def __init__(self, name: str, spec: Spec, layout: Forms) -> None:
        self._name, self._spec, self._layout = name, spec, layout
        self._steps, width = layout["reward",][0]
        self._has_ended = np.ones(width, bool)
        self._successors = {
            key[1:]: np.zeros(shape[1:], dtype)
            for key, (shape, dtype) in layout.items()
            if key[0] == "next_observation"
        }
        self._returns, self._lengths = np.zeros(width), np.zeros(width, np.int64)

    def to_block(self, fields: Any) -> Block:
        if not isinstance(fields, Mapping):
            raise self._fail(f"a {type(fields).__name__}. It must return a dict of arrays.")
        known = field_names(self._layout)
        for name in fields.keys() - known.keys():
            hint = checks.suggestion(name, known) or f" The fields are {', '.join(known)}."
            raise self._fail(f"{name!r}, which this run has no use for.{hint}")
        block: Block = {}
        for key, (shape, dtype) in self._layout.items():
            if (name := "/".join(key)) in fields:
                block[key] = self._array(key, fields[name], shape, np.dtype(dtype))
            elif name == "valid" or (name == "next_action_mask" and block["action_mask",].all()):
                block[key] = np.ones(shape, bool)
            elif key == PACKED_INFO:
                raise self._fail("no info, which hindsight's rules read. Only super().collect() keeps that.")
            else:
                source = "what came of each step" if key[0] in _OUTCOMES else "what `act` returns"
                raise self._fail(f"no {name!r}. Record it from {source}, in the shape {shape}.")
        if not block["valid",].any():
            raise self._fail("no step that is 'valid', so the run would never end.")
        self._check_options(block)
        for env in range(len(self._has_ended)):
            self._check_order(block, env)
        return block

    def statistics(self, block: Block) -> Statistics:
        """An episode's score is the sum of its rewards."""
        statistics = Statistics(saw_masks=not block["action_mask",].all())
        valid = block["valid",]
        ends = valid & (block["terminated",] | block["truncated",])
        for reward, is_valid, has_ended in zip(block["reward",] * valid, valid, ends, strict=True):
            self._returns += reward
            self._lengths += is_valid
            statistics.returns += self._returns[has_ended].tolist()
            statistics.lengths += self._lengths[has_ended].tolist()
            self._returns[has_ended] = self._lengths[has_ended] = 0
        statistics.inner_returns = list(statistics.returns)
        return statistics

    def _array(self, key: Key, given: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        name = repr("/".join(key))
        try:
            values = np.asarray(given)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._fail(f"a {name} that is no NumPy array: {error}") from None
        if key[0] == "state" and values.shape == (self._steps, *shape[1:]):
            values = values[: shape[0]]  # A rollout keeps only that of its start.
        if values.shape != shape:
            raise self._fail(f"{name} in the shape {values.shape}. Make it {shape}: steps first, then envs.")
        if values.dtype.kind not in "biuf":
            raise self._fail(f"{name} as {values.dtype}. Make it {dtype}.")
        with np.errstate(invalid="ignore", over="ignore"):
            converted = np.array(values, dtype, order="C")
        is_good = np.isfinite(converted) if dtype.kind == "f" else converted == values
        if not is_good.all():
            step, env, *_ = place = tuple(np.argwhere(~is_good)[0])
            raise self._fail(
                f"{values[place]} in {name}, at step {step} of env {env}. It must hold finite {dtype} values."
            )
        return converted

    def _check_options(self, block: Block) -> None:
        for leaf in self._spec.actions.leaves:
            if not leaf.is_box and leaf.out_of_range(block[("action", *leaf.key)] + leaf.start).any():
                raise self._fail(f"an {leaf.label} outside {leaf.space}. Number the choices from 0.")
        for leaf in self._spec.observations.leaves:
            for side in () if leaf.is_box else ("observation", "next_observation"):
                if leaf.out_of_range(block[(side, *leaf.key)]).any():
                    raise self._fail(f"a value outside {leaf.space} in {'/'.join((side, *leaf.key))!r}.")

    def _check_order(self, block: Block, env: int) -> None:
        """Returns are cut at `first`, and replay keeps one copy of an observation for two steps."""
        if not len(steps := np.flatnonzero(block["valid",][:, env])):
            return
        ended = np.r_[self._has_ended[env], (block["terminated",] | block["truncated",])[steps, env]]
        if len(wrong := steps[block["first",][steps, env] != ended[:-1]]):
            raise self._fail(
                f"a wrong 'first' at step {wrong[0]} of env {env}. It must be True at an env's very first "
                "step and after one that is terminated or truncated, and nowhere else."
            )
        self._has_ended[env] = ended[-1]
        for leaf, latest in self._successors.items():
            expected = np.concatenate([latest[env][None], block[("next_observation", *leaf)][steps, env]])
            differs = (block[("observation", *leaf)][steps, env] != expected[:-1]).reshape(len(steps), -1)
            if len(wrong := steps[differs.any(1) & ~ended[:-1]]):
                raise self._fail(
                    f"an {'/'.join(('observation', *leaf))!r} at step {wrong[0]} of env {env} that is not "
                    "the next_observation of the step before. To cut an episode, mark it 'truncated'."
                )
            latest[env] = expected[-1]

    def _fail(self, problem: str) -> ValueError:
        return ValueError(f"{self._name}.collect returned {problem}")
