"""A function of independent rows, such as a network's forward pass, compiled for a fixed number of them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from rl_lightning.compiler.program import CompiledProgram
from rl_lightning.compiler.thread_pool import thread_pool
from rl_lightning.core.threads import one_thread

# More rows or more elements than these would only leave the cache.
_MOST_ROWS = 2**11
_MOST_ELEMENTS = 2**21
_MOST_EAGER_ELEMENTS = 2**25  # Bounds the memory of a pass over pixels.
_MOST_PADDING = 4  # A remainder that would be mostly padding runs eagerly.


class RowFunction:
    """It keeps no gradients. The first call settles how many rows go at a time."""

    def __init__(self, function: Callable[[Sequence[Tensor]], Tensor], compiled: bool) -> None:
        self._function, self._compiled = function, compiled
        self._inputs: list[Tensor] = []
        self._outputs: dict[str, Tensor] = {}
        self._program = CompiledProgram(self._run, compiled=True)

    @torch.no_grad()
    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        rows, elements = len(inputs[0]), sum(each[0].numel() for each in inputs)
        if not self._compiled:
            parts = zip(
                *(each.split(max(1, _MOST_EAGER_ELEMENTS // elements)) for each in inputs), strict=True
            )
            return torch.cat([self._function(part) for part in parts])
        if [(each.shape[1:], each.dtype) for each in inputs] != [
            (each.shape[1:], each.dtype) for each in self._inputs
        ]:
            most = max(1, min(_MOST_ROWS, _MOST_ELEMENTS // elements))
            size = -(-rows // -(-rows // most))
            self._inputs = [each[:size].clone(memory_format=torch.contiguous_format) for each in inputs]
            self._outputs.clear()
        results = []
        with ExitStack() as stack:
            if (executable := self._program.executable) is not None and not executable.uses_torch_threads:
                stack.enter_context(
                    thread_pool(torch.get_num_threads() if executable.uses_thread_pool else 1)
                )
                stack.enter_context(one_thread())
            for start in range(0, rows, size := len(self._inputs[0])):
                if (count := min(size, rows - start)) * _MOST_PADDING < size:
                    results.append(self._function([each[start:] for each in inputs]))
                    continue
                for own, given in zip(self._inputs, inputs, strict=True):
                    own[:count] = given[start : start + count]
                self._program()
                results.append(self._outputs["rows"][:count].clone())
        return torch.cat(results)

    def _run(self) -> None:
        result = self._function(self._inputs)
        if not self._outputs:
            self._outputs["rows"] = torch.empty_like(result)
        self._outputs["rows"].copy_(result)
