"""Which rows on a device a minibatch is made from. Draws come from that device's global generator."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.arrays import Forms
from rl_lightning.core.tensor_fields import Tensors
from rl_lightning.data.replay.on_device.storage import DeviceRows, DeviceStorage
from rl_lightning.data.replay.on_device.views import DeviceView
from rl_lightning.data.replay.selectors import FIRST_PRIORITY, LEAST_PRIORITY

_NONE = -1.0
# Weights are summed as whole numbers, which add up to about this. A float32 sum over a million rows would
# lose the small ones, and a GPU's order of adding could make it fall, or differ between runs.
_TOTAL = 2.0**48


def _below(limit: Tensor, count: int) -> Tensor:
    """Random whole numbers. Each is made of two draws, since MPS draws only 32 bits."""
    high, low = torch.randint(2**30, (2, count), device=limit.device)
    return (high * 2**30 + low) % limit


def draw_uniformly(storage: DeviceStorage, count: int) -> DeviceRows:
    ends = (storage.head - storage.tail).cumsum(0)
    places = _below(ends[-1], count)
    env = torch.searchsorted(ends, places, right=True)
    return DeviceRows(env, places + (storage.head - ends)[env])


class DevicePriorities:
    """A priority for each row that can be drawn. With an `alpha` of 0, draws are uniform among those."""

    def __init__(self, storage: DeviceStorage, view: DeviceView, alpha: float) -> None:
        self._storage, self._view, self.alpha = storage, view, alpha
        self.forms: Forms = {("priority",): ((storage.size + 1,), np.float32), ("highest",): ((), np.float32)}

    def attach(self, tensors: Tensors) -> None:
        self.by_slot = tensors["priority",].fill_(_NONE)
        """Negative for a row that cannot be drawn."""
        self.highest = tensors["highest",].fill_(_NONE)
        """So far. Negative until a row has been given one."""

    def is_empty(self) -> bool:
        return bool((self.by_slot[:-1] < 0).all())

    def admit_at_once(self, slots: Tensor) -> None:
        self.by_slot[slots] = self._for_new_rows()

    def retire(self, overwritten: Tensor) -> None:
        """The rows that were in these slots, and those that needed them."""
        storage = self._storage
        self.by_slot.index_fill_(0, overwritten.flatten(), _NONE)
        oldest = storage.tail + torch.arange(self._view.looks_back, device=storage.device)[:, None]
        slots = storage.slots(storage.envs, oldest)
        self.by_slot[slots] = self.by_slot[slots].masked_fill_(~self._is_whole(oldest, slots), _NONE)

    def retire_dropped(self) -> None:
        """The rows that have left without being overwritten, and those that needed them."""
        storage = self._storage
        slots = torch.arange(storage.size, device=storage.device)
        rows = storage.rows_at(slots)
        self.retire(slots.masked_fill_(rows.number < storage.head[rows.env], storage.size))

    def admit(self, steps: int, rate: Callable[[DeviceRows], Tensor] | None) -> None:
        """Those that each env's latest `steps` rows have completed. Unless rated, they get the highest."""
        storage, view = self._storage, self._view
        span = min(steps + view.reach, storage.length)
        number = storage.head + torch.arange(-span, 0, device=storage.device)[:, None]
        slots = storage.slots(storage.envs, number)
        is_complete = number < torch.maximum(storage.finished(), storage.head - view.reach)
        is_start = storage.step[slots] % view.stride == 0
        is_new = is_complete & is_start & self._is_whole(number, slots) & (self.by_slot[slots] < 0)
        if rate is None:
            priorities = self._for_new_rows()
        else:
            most = min(steps + view.reach // view.stride + 1, span)
            chosen = is_new.float().topk(most, dim=0).indices
            number, slots, is_new = (each.gather(0, chosen) for each in (number, slots, is_new))
            rated = rate(DeviceRows(storage.envs.repeat(most), number.flatten())).to(storage.device)
            priorities = rated.float().abs().reshape(number.shape).masked_fill(~is_new, _NONE)
            torch.maximum(self.highest, priorities.max(), out=self.highest)
        self.by_slot[slots] = torch.where(is_new, priorities, self.by_slot[slots])

    def draw(self, count: int, beta: Tensor) -> tuple[Tensor, Tensor]:
        """Slots, one from each of `count` equal parts of the total, and the weights of their losses."""
        priorities = self.by_slot[:-1]
        weights = ((priorities + LEAST_PRIORITY) ** self.alpha).masked_fill_(priorities < 0, 0)
        ends = (weights / (weights.sum() / _TOTAL)).ceil_().long().cumsum(0)
        # The clamps keep a NaN from indexing out of bounds before `require_finite` has its turn.
        part = (ends[-1] // count).clamp(min=1)
        places = torch.arange(count, device=ends.device) * part + _below(part, count)
        slots = torch.searchsorted(ends, places, right=True).clamp_(max=len(ends) - 1)
        drawn = weights[slots]
        return slots, (drawn.min() / drawn) ** beta

    def reprioritize(self, slots: Tensor, priorities: Tensor) -> None:
        """A row that was drawn twice gets the larger. Which of two writes wins on a GPU is chance."""
        priorities = priorities.abs()
        self.by_slot.scatter_reduce_(0, slots, priorities, "amax", include_self=False)
        torch.maximum(self.highest, priorities.max(), out=self.highest)

    def _for_new_rows(self) -> Tensor:
        return self.highest.masked_fill(self.highest < 0, FIRST_PRIORITY)

    def _is_whole(self, number: Tensor, slots: Tensor) -> Tensor:
        return number - self._storage.step[slots].clamp(max=self._view.looks_back) >= self._storage.tail
