"""One loss and one optimiser: gradient, all-reduce, clipping and step."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from rl_lightning.compiler.program import Program
from rl_lightning.core.devices import Inlet
from rl_lightning.core.notices import logger
from rl_lightning.updates.optimizers import FlatRule, has_flat_rule, trainable, views_like
from rl_lightning.updates.ranks import Ranks
from rl_lightning.updates.terms import Terms, require_finite, total_loss

if TYPE_CHECKING:
    from tensordict import TensorDict

Losses = Callable[["TensorDict"], Mapping[str, Tensor]]


class Update:
    """Minimises `losses` over the parameters of `optimizer`, eagerly or compiled.

    `load` a `[T, B]` batch, then `step` on some or all of its columns, as often as wanted. A module with
    several optimisers has an `Update` for each.

    The gradient is taken with `autograd.grad` and all-reduced here, in one flat buffer. DDP's own hooks
    would miss a plain `backward`, and would fail on the parameters that a loss does not use.

    Args:
        losses: maps a minibatch to named scalars. Those that carry a gradient are summed and minimised.
        owner: the module that holds everything which `losses` reads.
    """

    def __init__(
        self,
        losses: Losses,
        optimizer: Optimizer,
        owner: nn.Module,
        *,
        max_grad_norm: float | None = None,
        compiled: bool = False,
        ranks: Ranks | None = None,
    ) -> None:
        self._losses = losses
        self._optimizer = optimizer
        self._owner = owner
        self._max_grad_norm = max_grad_norm
        self._compiled = compiled
        self._ranks = ranks or Ranks()
        self._layout: list[Any] = []
        self._rules: list[FlatRule] = []
        self._gradient_programs: dict[int | None, Program] = {}

    @property
    def is_compiled(self) -> bool:
        return any(program.replay is not None for program in self._gradient_programs.values())

    @property
    def is_native(self) -> bool:
        """Whether it is compiled with nothing large left to PyTorch, and so has no use for its threads."""
        replays = [program.replay for program in self._gradient_programs.values()]
        return bool(replays) and all(
            replay is not None and not replay.uses_torch_threads for replay in replays
        )

    @property
    def uses_team(self) -> bool:
        return any(
            program.replay and program.replay.uses_team for program in self._gradient_programs.values()
        )

    def load(self, batch: "TensorDict", in_place: bool = False) -> None:
        """With `in_place`, steps read the batch's own memory, which the caller may refill between them."""
        fields = dict(batch.items(include_nested=True, leaves_only=True))
        layout = [
            [(key, value.shape, value.dtype) for key, value in fields.items()],
            in_place and id(batch),
            [[id(parameter) for parameter in trainable(group)] for group in self._optimizer.param_groups],
        ]
        if layout != self._layout or not all(rule.is_current for rule in self._rules):
            self._layout = layout
            self._prepare(batch, in_place)
        if not self._compiled:
            self._batch = batch
            return
        if not in_place:
            for target, value in zip(self._fields, fields.values(), strict=True):
                target.copy_(value)
        for program in self._gradient_programs.values():
            program.check_tensors()

    def step(
        self, columns: np.ndarray | None = None, unless: Callable[[Mapping[str, float]], bool] | None = None
    ) -> bool:
        """Update on the given columns of the batch, and return whether the step was taken.

        Args:
            columns: indices into B, or None for all. A negative entry is padding: it counts from the end,
                and its rows are marked as not `valid`. Equal sizes let one compiled program serve all.
            unless: is shown the loss terms, averaged over ranks, and can call the step off on all ranks.
        """
        self._find_gradient(columns)
        if unless is not None and unless(self._terms):
            return False
        if isinstance(self._optimizer, LBFGS):
            self._step_stock(lambda: self._reevaluate(columns))
        elif self._compiled and self._rules:
            for rule in self._rules:
                rule.advance()
            self._step_program()
        else:
            self._clip()
            self._step_stock()
        return True

    def take_means(self) -> dict[str, float]:
        """The mean of each loss term over the steps since the last call."""
        means = self._terms.take_means() if self._layout else {}
        require_finite(means)
        return means

    def _prepare(self, batch: "TensorDict", in_place: bool) -> None:
        """Lay out the buffers. This happens again if the batch changes shape or weights are (un)frozen."""
        groups = [group for group in self._optimizer.param_groups if trainable(group)]
        self._parameters = [parameter for group in groups for parameter in trainable(group)]
        if not self._parameters:
            raise ValueError("Every parameter of the optimiser is frozen, so there is nothing to train.")
        sizes = [sum(parameter.numel() for parameter in trainable(group)) for group in groups]
        self._message = self._parameters[0].new_zeros(sum(sizes) + Terms.SIZE + 1)
        self._gradient, term_storage, self._checksum = self._message.detach().split(
            [sum(sizes), Terms.SIZE, 1]
        )
        self._gradients = views_like(self._gradient, self._parameters)
        self._terms = Terms(term_storage)
        # Reading a value would make a GPU wait, so there a NaN is found at the end of the training step.
        self._checksum_array = self._checksum.numpy() if self._message.is_cpu else np.zeros(1)
        self._gradient_programs = {}
        self._columns: dict[int, Inlet] = {}
        self._rules = []
        if self._compiled:
            self._batch = batch if in_place else batch.clone().contiguous()
            self._fields = [self._batch.get(key) for key, _, _ in self._layout[0]]
            if has_flat_rule(self._optimizer):
                pieces = zip(groups, self._gradient.split(sizes), strict=True)
                self._rules = [FlatRule(self._optimizer, group, gradient) for group, gradient in pieces]
            self._step_program = Program(
                self._step_flat, self._owner, compiled=True, audited=False, device=self._message.device
            )

    def _find_gradient(self, columns: np.ndarray | None) -> None:
        width = None if columns is None else len(columns)
        if width not in self._gradient_programs:
            self._add_gradient_program(width)
        if width is not None:
            self._columns[width].array[:] = columns
            self._columns[width].send()
        self._gradient_programs[width]()
        if self._ranks.size > 1:
            self._ranks.sum(self._message).div_(self._ranks.size)
        if not math.isfinite(self._checksum_array[0]):
            require_finite({**self._terms, "the gradient": float(self._checksum)})

    def _add_gradient_program(self, width: int | None) -> None:
        columns = None
        if width is not None:
            self._columns[width] = Inlet(np.zeros(width, np.int64), self._message.device)
            columns = self._columns[width].tensor
        self._gradient_programs[width] = Program(
            lambda: self._write_gradient(columns),
            self._owner,
            compiled=self._compiled,
            on_fallback=self._run_eagerly,
            device=self._message.device,
        )

    def _write_gradient(self, columns: Tensor | None) -> None:
        terms = self._losses(self._batch.copy() if columns is None else _minibatch(self._batch, columns))
        loss = total_loss(terms)
        if loss is None:
            raise ValueError(f"None of the loss terms {list(terms)} depends on a trainable parameter.")
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        for target, gradient in zip(self._gradients, gradients, strict=True):
            if gradient is None:
                target.zero_()
            else:
                target.copy_(gradient.to_dense() if gradient.is_sparse else gradient)
        norm = self._gradient.square().sum().sqrt()
        self._terms.write({**terms, "total": loss, "gradient_norm": norm})
        self._checksum.copy_(norm + loss.detach())

    def _clip(self) -> None:
        self._terms.accumulate()
        if self._max_grad_norm is not None:
            norm = self._gradient.square().sum().sqrt()
            self._gradient.mul_((self._max_grad_norm / (norm + 1e-6)).clamp(max=1))

    @torch.no_grad()
    def _step_flat(self) -> None:
        self._clip()
        for rule in self._rules:
            rule.step()

    def _step_stock(self, closure: Callable[[], float] | None = None) -> None:
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient.to(parameter.dtype)
        self._optimizer.step(closure) if closure else self._optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None
        torch.clear_autocast_cache()  # It would serve the old weights to the next minibatch.

    def _reevaluate(self, columns: np.ndarray | None) -> float:
        self._find_gradient(columns)
        self._clip()
        return self._terms["total"]

    def _run_eagerly(self, reason: str) -> None:
        if self._compiled and self._ranks.rank == 0:
            logger.warning(f"The update runs eagerly, because {reason}.")
        self._compiled = False
        self._gradient_programs.clear()


def _minibatch(batch: "TensorDict", columns: Tensor) -> "TensorDict":
    is_real = columns >= 0
    columns = torch.where(is_real, columns, columns + batch.shape[1])
    rows = batch.apply(lambda field: field.index_select(1, columns), batch_size=[len(batch), len(columns)])
    return rows.set("valid", rows["valid"] & is_real)
