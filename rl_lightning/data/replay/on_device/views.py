"""The minibatches of `replay.views`, from storage on a device."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core import devices
from rl_lightning.core.arrays import Forms, Key
from rl_lightning.core.contracts import SequenceShape
from rl_lightning.core.tensor_fields import Tensors
from rl_lightning.data.replay.on_device.storage import DeviceRows, DeviceStorage
from rl_lightning.data.replay.storage import OBSERVED, successor_key

_SUCCESSORS = [f"next_{name}" for name in OBSERVED]
_OF_THE_LAST_STEP = {*_SUCCESSORS, "terminated", "truncated"}


def _window(storage: DeviceStorage, rows: DeviceRows, offsets: Tensor, own: int) -> tuple[Tensor, Tensor]:
    """The `[W, N]` slots around rows, and which are in their episodes. The others repeat the nearest that is.

    Args:
        offsets: `[W, 1]`, counting up through a 0 at the index `own`.
    """
    number = rows.number + offsets
    steps = storage.step[storage.slots(rows.env, number)]
    is_on = (number < storage.head[rows.env]) & (steps == steps[own] + offsets)
    nearest = offsets.clamp(-steps[own], is_on[own:].sum(0) - 1)
    return storage.slots(rows.env, rows.number + nearest), nearest == offsets


def _spread_over(mask: Tensor, values: Tensor) -> Tensor:
    return mask.reshape(*mask.shape, *[1] * (values.dim() - mask.dim()))


class DeviceTransitions:
    looks_back = reach = 0
    stride = 1

    def __init__(self, storage: DeviceStorage, n_step: int, gamma: float) -> None:
        self._storage = storage
        self.forms: Forms = {}
        self.n_step, self.gamma = n_step, gamma

    def attach(self, tensors: Tensors) -> None:
        self._offsets = torch.arange(self.n_step, device=self._storage.device)[:, None]
        self._powers = torch.zeros(self.n_step + 1, device=self._storage.device)
        self._send_powers()

    def set_returns(self, n_step: int, gamma: float) -> None:
        """A new `gamma` is written in place, so that it may follow a schedule under a CUDA graph."""
        before, self.n_step, self.gamma = (self.n_step, self.gamma), n_step, gamma
        if n_step != before[0]:
            self.attach({})
        elif gamma != before[1]:
            self._send_powers()

    def read(self, rows: DeviceRows, keys: Iterable[Key]) -> Tensors:
        fields = self._storage.fields
        if len(self._offsets) == 1:
            slots = self._storage.slots(*rows)[None]
            batch = {key: fields[key][slots] for key in keys}
            valid, discount = torch.ones_like(slots, dtype=torch.bool), self._powers[1]
        else:
            slots, inside = _window(self._storage, rows, self._offsets, 0)
            batch = {
                key: fields[key][slots[-1:] if key[0] in _OF_THE_LAST_STEP else slots[:1]]
                for key in keys
                if key != ("reward",)
            }
            rewards = self._powers[:-1, None] * fields["reward",][slots] * inside
            batch["reward",] = rewards.sum(0, keepdim=True)
            valid, discount = inside[:1], self._powers[inside.sum(0, keepdim=True)]
        return batch | {("valid",): valid, ("discount",): discount * ~batch["terminated",]}

    def _send_powers(self) -> None:
        devices.upload(self._powers, (self.gamma ** np.arange(self.n_step + 1)).astype(np.float32))


class DeviceSequences:
    """
    Args:
        states: the shape and dtype of each part of one env's state.
    """

    def __init__(self, storage: DeviceStorage, shape: SequenceShape, n_step: int, states: Forms) -> None:
        self._storage, self._burn_in, self.stride = storage, shape.burn_in, shape.stride
        self.looks_back, self.reach = shape.burn_in + 1, shape.length + n_step - 1
        """How many rows a sequence needs before its own, and after it."""
        self._spacing = -shape.burn_in % shape.stride or shape.stride  # The least between two kept states.
        self._states_length = storage.length // self._spacing + 2
        self._spare = self._states_length * storage.num_envs
        self.forms: Forms = {key: ((self._spare + 1, *size), dtype) for key, (size, dtype) in states.items()}

    def attach(self, tensors: Tensors) -> None:
        self.states = {key: tensors[key] for key in self.forms}
        self._offsets = torch.arange(-self.looks_back, self.reach + 1, device=self._storage.device)[:, None]

    def keep_states(self, piece: Tensors, number: Tensor, slots: Tensor) -> None:
        is_kept = piece["valid",] & self.starts_burn_in(slots)
        places = self.state_slots(self._storage.envs, number).masked_fill_(~is_kept, self._spare)
        for key, ring in self.states.items():
            ring[places] = piece[key]

    def starts_burn_in(self, slots: Tensor) -> Tensor:
        step = self._storage.step[slots]
        return (step > 0) & ((step + self._burn_in) % self.stride == 0)

    def state_slots(self, env: Tensor, number: Tensor) -> Tensor:
        return number // self._spacing % self._states_length * self._storage.num_envs + env

    def read(self, rows: DeviceRows, keys: Iterable[Key]) -> Tensors:
        fields, offsets = self._storage.fields, self._offsets[1:]
        window, inside = _window(self._storage, rows, self._offsets, self.looks_back)
        slots, valid = window[1:], inside[1:]
        step = self._storage.step[slots[self._burn_in]]
        first, is_over = step + offsets <= 0, ~valid & (offsets > 0)
        batch: Tensors = {("first",): first, ("valid",): valid}
        for key in keys:
            if key in self.states:
                state = self.states[key][self.state_slots(rows.env, rows.number - self._burn_in)]
                batch[key] = state.masked_fill_(_spread_over(step <= self._burn_in, state), 0)[None]
            elif key[0] in OBSERVED:
                final = fields[successor_key(key)][slots[-1:]]
                batch[key] = torch.where(_spread_over(is_over, final), final, fields[key][slots])
            elif key[0] in ("action", "reward"):
                values = fields[key][window]
                batch[key] = values[1:] * valid if key == ("reward",) else values[1:]
                previous = values[:-1].masked_fill(_spread_over(first, values), 0)
                batch[(f"previous_{key[0]}", *key[1:])] = previous
            elif key[0] in ("terminated", "truncated"):
                batch[key] = fields[key][slots] & valid
            elif key[0] not in ("first", *_SUCCESSORS):
                batch[key] = fields[key][slots]
        return batch


DeviceView = DeviceTransitions | DeviceSequences
