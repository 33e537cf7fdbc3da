"""All that `predict` does, in tensor operations on named inputs."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.core.actions import blank_actions, box_scale
from rl_lightning.core.policy import Policy, Step
from rl_lightning.core.spaces import Leaf
from rl_lightning.core.specs import Spec


class Port(NamedTuple):
    """An input or an output. `shape` leaves out the batch."""

    name: str
    shape: tuple[int, ...]
    dtype: str


class Standalone(nn.Module):
    """A policy's memory and its previous action travel side by side, as the columns of one `state`."""

    def __init__(self, policy: Policy, spec: Spec, takes_mask: bool, mask_leaf: int | None) -> None:
        super().__init__()
        self.policy = policy
        self.decoders = nn.ModuleList(_Decoder(leaf) for leaf in spec.actions.leaves)
        self._spec = spec
        self.mask_leaf = mask_leaf
        """The index of the observation's part that is read as the mask."""
        memory = policy.initial_state(1)
        self._names = list(memory)
        self._forms = [
            (tuple(part.shape[1:]), part.dtype)
            for part in (*map(torch.from_numpy, blank_actions(spec.actions, 1)), *memory.values())
        ]
        self._widths = [math.prod(shape) for shape, _ in self._forms]
        self.inputs = [_port("observation", leaf) for leaf in spec.observations.leaves]
        self.outputs = [_port("action", leaf) for leaf in spec.actions.leaves]
        if memory:
            self.inputs += [Port("state", (sum(self._widths),), "float32"), Port("episode_start", (), "bool")]
            self.outputs.append(Port("next_state", (sum(self._widths),), "float32"))
        if policy.reads_reward:
            self.inputs.append(Port("reward", (), "float32"))
        if takes_mask:
            self.inputs.append(Port("action_mask", (spec.masks.size,), "bool"))

    def forward(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        spec, given = self._spec, {port.name: each for port, each in zip(self.inputs, tensors, strict=True)}
        zeros = torch.zeros(tensors[0].shape[0])
        first = given.get("episode_start", zeros == 0)
        reward = given.get("reward", zeros)
        state = given.get("state", zeros[:, None].expand(-1, sum(self._widths)))
        parts = [
            columns.reshape(zeros.shape[0], *shape).to(dtype)
            for columns, (shape, dtype) in zip(state.split(self._widths, 1), self._forms, strict=True)
        ]
        previous_action, memory = parts[: len(self.decoders)], parts[len(self.decoders) :]
        observation = [
            values.to(getattr(torch, leaf.observation_dtype.name))
            for leaf, values in zip(spec.observations.leaves, tensors, strict=False)
        ]
        mask = given.get("action_mask", (zeros == 0)[:, None].expand(-1, spec.masks.size))
        if self.mask_leaf is not None:
            mask = observation[self.mask_leaf].reshape(zeros.shape[0], -1).float() != 0
        step = Step(
            spec.observations.nest(observation),
            spec.actions.nest(previous_action),
            reward if self.policy.outlives_episodes else torch.where(first, zeros, reward),
            first,
            mask,
            zeros[:, None][:, :0],
            zeros,
        )
        action, next_memory, _ = self.policy.act(step, dict(zip(self._names, memory, strict=True)), False)
        leaves = spec.actions.unnest(action)
        outputs = [decode(leaf) for decode, leaf in zip(self.decoders, leaves, strict=True)]
        if self._names:
            parts = [*leaves, *(next_memory[name] for name in self._names)]
            outputs.append(torch.cat([part.reshape(zeros.shape[0], -1).float() for part in parts], 1))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class _Decoder(nn.Module):
    """`ActionDecoder`, for one leaf."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self._is_box, self._dtype = leaf.is_box, getattr(torch, leaf.dtype.name)
        arrays: dict[str, Any] = {"start": leaf.start}
        if leaf.is_box:
            precision = np.float32 if leaf.dtype == np.float32 else np.float64  # Many runtimes lack doubles.
            arrays = {name: np.asarray(each, precision) for name, each in box_scale(leaf)._asdict().items()}
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array))

    def forward(self: Any, values: Tensor) -> Tensor:
        if not self._is_box:
            return (values + self.start).to(self._dtype)
        clipped = (
            (values.to(self.radius.dtype) * self.radius + self.centre).maximum(self.low).minimum(self.high)
        )
        return (clipped if self._dtype.is_floating_point else clipped.round()).to(self._dtype)


def _port(role: str, leaf: Leaf) -> Port:
    return Port(".".join([role, *leaf.key]), leaf.shape, leaf.dtype.name)
