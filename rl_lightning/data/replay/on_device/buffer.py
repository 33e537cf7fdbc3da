"""`Replay` for collections that are tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.compiler.program import CompiledProgram
from rl_lightning.core.arrays import Arrays, Forms, bytes_of
from rl_lightning.core.contracts import SequenceShape
from rl_lightning.core.tensor_fields import ArraysOrTensors, Tensors, copy_fields, holds_tensors, zeros_of
from rl_lightning.data.replay.buffer import require_room
from rl_lightning.data.replay.on_device.selectors import DevicePriorities, draw_uniformly
from rl_lightning.data.replay.on_device.storage import DeviceRows, DeviceStorage
from rl_lightning.data.replay.on_device.views import DeviceSequences, DeviceTransitions, DeviceView
from rl_lightning.data.replay.selectors import require_finite
from rl_lightning.data.replay.storage import OBSERVED, Rows


class DeviceReplay:
    """For the same rows, it gives the same minibatches as `Replay`, which describes the arguments.

    `add`, `sample` and `reprioritize` never wait for the device. It takes no memory until `open`.

    Args:
        first_priorities: takes and gives tensors. It gets neither observations nor states, since shapes
            are fixed, and so it rates every sample that could be new.
    """

    def __init__(
        self,
        fields: Forms,
        *,
        num_envs: int,
        capacity: int,
        gamma: float,
        n_step: int = 1,
        sequences: SequenceShape | None = None,
        alpha: float | None = None,
        first_priorities: Callable[[Any], Any] | None = None,
    ) -> None:
        per_row = {key: form for key, form in fields.items() if key[0] != "state"}
        self.fields, self.sequences = fields if sequences else per_row, sequences
        states = {key: form for key, form in self.fields.items() if key not in per_row}
        self.storage = storage = DeviceStorage(per_row, num_envs, capacity)
        self._view: DeviceView = DeviceTransitions(storage, n_step, gamma)
        if sequences is not None:
            require_room(sequences, n_step, storage.length, num_envs)
            self._view = DeviceSequences(storage, sequences, n_step, states)
        self.is_prioritized = alpha is not None
        self._priorities: DevicePriorities | None = None
        if self.is_prioritized or sequences:
            self._priorities = DevicePriorities(storage, self._view, alpha or 0.0)
        self._first_priorities = first_priorities if self.is_prioritized else None
        self._keys = [*storage.row_forms, *states]
        self._step_forms = storage.row_forms | states | {("valid",): ((), bool)}
        self._parts = [part for part in (storage, self._view, self._priorities) if part is not None]
        self.nbytes = sum(bytes_of(part.forms) for part in self._parts)

    def open(self, device: torch.device, compiled: bool = False) -> "DeviceReplay":
        """Take memory. With `compiled`, adding and sampling each become one CUDA graph."""
        for part in self._parts:
            part.attach(zeros_of(part.forms, device))
        self._compiled = compiled
        self._adding: dict[int, tuple[Tensors, CompiledProgram]] = {}  # By the steps of a block.
        self._sampling: dict[int, tuple[Tensors, CompiledProgram]] = {}  # By the samples.
        self._beta, self._sent_beta = torch.ones((), device=device), 1.0
        return self

    def __len__(self) -> int:
        return int((self.storage.head - self.storage.tail).sum())

    def set_returns(self, n_step: int, gamma: float) -> None:
        if isinstance(self._view, DeviceTransitions):
            if n_step != self._view.n_step:
                self._sampling.clear()
            self._view.set_returns(n_step, gamma)

    def can_sample(self) -> bool:
        """It waits for the device. Once it is true, it stays so."""
        return len(self) > 0 if self._priorities is None else not self._priorities.is_empty()

    def add(self, block: ArraysOrTensors) -> None:
        """Store the valid steps of a `[T, B]` collection, or of arrays from a file."""
        length = self.storage.length
        if (steps := len(block["valid",])) > length:
            for start in range(0, steps, length):
                self.add({key: rows[start : start + length] for key, rows in block.items()})
            return
        if holds_tensors(block):
            staged, program = self._adding.get(steps) or self._prepare_adding(steps)
            copy_fields(staged, block)
            program()
        else:
            forms = self._step_forms.items()
            self._store({key: self.storage.upload(np.array(block[key], dtype)) for key, (_, dtype) in forms})
        if self._first_priorities is not None:  # Apart, since it runs the module's code, on its device.
            self._admit(steps)

    def keep_newest(self, count: int) -> None:
        self.storage.tail.clamp_(min=self.storage.head - count)
        if self._priorities is not None:
            self._priorities.retire_dropped()

    def sample(self, count: int, beta: float = 1.0) -> tuple[Tensors, Tensor]:
        """A `[T, count]` minibatch, and its slots for `reprioritize`. The next call overwrites both."""
        if beta != self._sent_beta:
            self._beta.fill_(beta)
            self._sent_beta = beta
        drawn, program = self._sampling.get(count) or self._prepare_sampling(count)
        program()
        batch = dict(drawn)
        return batch, batch.pop(("slot",))

    def reprioritize(self, slots: Tensor, priorities: Tensor) -> None:
        """Of the latest minibatch, before anything is added."""
        assert self._priorities is not None
        self._priorities.reprioritize(slots, priorities.to(slots.device))

    def require_finite_priorities(self) -> None:
        """Of all that have been given so far. It waits for the device, if replay is prioritised."""
        if self._priorities is not None and self.is_prioritized:
            require_finite(self._priorities.highest.cpu().numpy())

    def cut(self, envs: np.ndarray) -> None:
        self.storage.cut(envs)
        if self.sequences is not None:
            self._admit(1)

    def priorities(self, rows: Rows) -> np.ndarray:
        if self._priorities is None or not self._priorities.alpha:
            return np.full(len(rows.env), np.nan)
        priorities = self._priorities.by_slot[self.storage.slots(*self.storage.uploaded(rows))].cpu().numpy()
        return np.where(priorities < 0, np.nan, priorities)

    def highest_priority(self) -> float | None:
        if self._priorities is None or not self._priorities.alpha:
            return None
        return highest if (highest := float(self._priorities.highest)) >= 0 else None

    def restore_priorities(self, rows: Rows, priorities: np.ndarray, highest: float | None = None) -> None:
        assert self._priorities is not None
        storage = self.storage
        is_held = rows.number >= storage.bounds()[0][rows.env]
        if (is_known := is_held & ~(np.isnan(priorities) | np.isnan(self.priorities(rows)))).any():
            slots = storage.slots(*storage.uploaded(rows.where(is_known)))
            self.reprioritize(slots, storage.upload(priorities[is_known].astype(np.float32)))
        if highest is not None:
            self._priorities.highest.fill_(abs(highest))

    def states(self, rows: Rows) -> tuple[np.ndarray, Arrays]:
        storage, view = self.storage, self._view
        if not isinstance(view, DeviceSequences):
            return np.zeros(len(rows.env), bool), {}
        has_state = view.starts_burn_in(storage.slots(*storage.uploaded(rows))).cpu().numpy()
        slots = view.state_slots(*storage.uploaded(rows.where(has_state)))
        return has_state, {key: ring[slots].cpu().numpy() for key, ring in view.states.items()}

    def _prepare_adding(self, steps: int) -> tuple[Tensors, CompiledProgram]:
        leading = (steps, self.storage.num_envs)
        forms = {key: ((*leading, *shape), dtype) for key, (shape, dtype) in self._step_forms.items()}
        staged = zeros_of(forms, self.storage.device)
        return self._adding.setdefault(steps, (staged, self._program(lambda: self._store(staged))))

    def _prepare_sampling(self, count: int) -> tuple[Tensors, CompiledProgram]:
        drawn: Tensors = {}

        def draw_in_place() -> None:
            batch = self._draw(count)
            if not drawn:
                drawn.update({key: each.new_empty(each.shape) for key, each in batch.items()})
            copy_fields(drawn, batch)

        return self._sampling.setdefault(count, (drawn, self._program(draw_in_place)))

    def _program(self, function: Callable[[], None]) -> CompiledProgram:
        return CompiledProgram(function, compiled=self._compiled, device=self.storage.device)

    def _store(self, piece: Tensors) -> None:
        number, slots = self.storage.add(piece)
        if isinstance(self._view, DeviceSequences) and self._view.states:
            self._view.keep_states(piece, number, slots)
        if self._priorities is None:
            return
        if self.sequences is None and self._first_priorities is None:
            self._priorities.admit_at_once(slots)
            return
        self._priorities.retire(slots)
        if self._first_priorities is None:
            self._admit(len(slots))

    def _admit(self, steps: int) -> None:
        assert self._priorities is not None
        self._priorities.admit(steps, None if self._first_priorities is None else self._rate)

    def _rate(self, rows: DeviceRows) -> Tensor:
        assert self._first_priorities is not None
        keys = (key for key in self.fields if key[0] not in (*OBSERVED, "state"))
        return self._first_priorities(self._view.read(rows, keys)).detach()

    def _draw(self, count: int) -> Tensors:
        if self._priorities is None:
            rows, weight = draw_uniformly(self.storage, count), self._beta.new_ones(count)
            slots = self.storage.slots(*rows)
        else:
            slots, weight = self._priorities.draw(count, self._beta)
            rows = self.storage.rows_at(slots)
        return self._view.read(rows, self._keys) | {("weight",): weight[None], ("slot",): slots}
