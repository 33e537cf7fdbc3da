"""Rings of transitions on a device, one per env."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.arrays import Forms, Key
from rl_lightning.core.tensor_fields import Tensors
from rl_lightning.data.replay.stacks import Stack
from rl_lightning.data.replay.storage import OBSERVED, Rows, successor_key


class DeviceRows(NamedTuple):
    """`Rows` as tensors, which broadcast against each other."""

    env: Tensor
    number: Tensor


class DeviceStorage:
    """An env's rows from `tail` up to `head` are whole, and are numbered as in `Storage`.

    A row has both of its observations, since storing each once would take shapes that depend on the data.
    For the same reason, steps that are not valid are written too: to a spare slot after the rings.
    """

    def __init__(self, fields: Forms, num_envs: int, capacity: int) -> None:
        self.num_envs = num_envs
        self.length = -(-capacity // num_envs)
        self.size = self.length * num_envs
        self.stacks: dict[Key, Stack] = {}
        self.row_forms = fields | {successor_key(key): fields[key] for key in fields if key[0] in OBSERVED}
        self.forms: Forms = {
            **{("ring", name): ((num_envs,), np.int64) for name in ("head", "tail", "opening", "cut_at")},
            ("row", "step"): ((self.size + 1,), np.int64),
        }
        for key, (shape, dtype) in self.row_forms.items():
            self.forms[("fields", *key)] = ((self.size + 1, *shape), dtype)

    def attach(self, tensors: Tensors) -> None:
        self.head, self.tail = tensors["ring", "head"], tensors["ring", "tail"]
        self._opening = tensors["ring", "opening"]  # The number of the first row of the latest episode.
        self._cut_at = tensors["ring", "cut_at"].fill_(-1)  # That of the first row after the latest cut.
        self.step = tensors["row", "step"]
        """For each slot, how many rows of its episode came before."""
        self.fields = {key[1:]: tensor for key, tensor in tensors.items() if key[0] == "fields"}
        self.device = self.head.device
        self.envs = torch.arange(self.num_envs, device=self.device)

    def slots(self, env: Tensor, number: Tensor) -> Tensor:
        return number % self.length * self.num_envs + env

    def rows_at(self, slots: Tensor) -> DeviceRows:
        env = slots % self.num_envs
        tail = self.tail[env]
        return DeviceRows(env, tail + (slots // self.num_envs - tail) % self.length)

    def add(self, piece: Tensors) -> tuple[Tensor, Tensor]:
        """Append the valid steps of a `[T, B]` block of up to `length`. Returns their numbers and slots."""
        valid = piece["valid",]
        number = valid.cumsum(0) + (self.head - 1)
        first = piece["first",] | (number == self._cut_at)
        opening = torch.where(valid & first, number, self._opening).cummax(0).values
        slots = self.slots(self.envs, number).masked_fill_(~valid, self.size)
        self.step[slots] = number - opening
        for key, ring in self.fields.items():
            ring[slots] = first if key == ("first",) else piece[key]
        self._opening.copy_(opening[-1])
        self.head.copy_(number[-1] + 1)
        self.tail.clamp_(min=self.head - self.length)
        return number, slots

    def cut(self, envs: np.ndarray) -> None:
        is_cut = self.upload(np.isin(np.arange(self.num_envs), envs)) & (self.head > self.tail)
        newest = self.slots(self.envs, self.head - 1)
        self.fields["truncated",][newest] |= is_cut & ~self.fields["terminated",][newest]
        self._cut_at.copy_(torch.where(is_cut, self.head, self._cut_at))

    def finished(self) -> Tensor:
        """For each env, the number below which its rows are of episodes that are over."""
        newest = self.slots(self.envs, self.head - 1)
        has_ended = self.fields["terminated",][newest] | self.fields["truncated",][newest]
        return torch.where(has_ended, self.head, self._opening)

    # The rest is for files, and waits for the device.

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.device)

    def uploaded(self, rows: Rows) -> DeviceRows:
        return DeviceRows(self.upload(rows.env), self.upload(rows.number))

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        tail, head = torch.stack([self.tail, self.head]).cpu().numpy()
        return tail, head

    def steps_of(self, rows: Rows) -> np.ndarray:
        return self.step[self.slots(*self.uploaded(rows))].cpu().numpy()

    def values_of(self, key: Key, rows: Rows) -> np.ndarray:
        return self.fields[key][self.slots(*self.uploaded(rows))].cpu().numpy()

    def distinct_frames(self, key: Key, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """As `Storage` gives them: within an episode, an observation is the row before's next one."""
        order = np.lexsort((rows.number, rows.env))
        before = np.empty_like(order)
        before[order] = np.roll(order, 1)
        follows = (rows.env[before] == rows.env) & (rows.number[before] == rows.number - 1)
        opens = ~follows | (self.steps_of(rows) == 0)
        before[opens] = len(order) + np.arange(opens.sum())
        frames = [self.values_of(successor_key(key), rows), self.values_of(key, rows.where(opens))]
        return np.concatenate(frames), np.stack([before, np.arange(len(order))]).astype(np.int32)

    def skip_to(self, numbers: np.ndarray, steps: np.ndarray) -> None:
        for counter, start in ((self.head, numbers), (self.tail, numbers), (self._opening, numbers - steps)):
            counter.copy_(self.upload(start))
