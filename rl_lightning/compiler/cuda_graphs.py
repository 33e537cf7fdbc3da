"""A recording on a GPU: its operations are captured once, and then launched as one CUDA graph."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_lightning.compiler.recording import Recording, leaves_of, map_tensors, memory_of


class GraphProgram:
    """Capturing runs no kernel, so it changes no tensor. Nor does it run autograd or the function."""

    uses_thread_pool = uses_torch_threads = False

    def __init__(self, recording: Recording, device: torch.device) -> None:
        self._rerun = Rerun(recording)  # It keeps the given tensors alive.
        self._graph = torch.cuda.CUDAGraph()
        try:
            # Other threads, such as NCCL's watchdog, may go on using the GPU meanwhile.
            with (
                torch.cuda.device(device),
                torch.cuda.graph(
                    self._graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local"
                ),
            ):
                self._rerun()
        except RuntimeError as error:
            # It can leave the stream, the allocator and the generator in the midst of capturing.
            raise RuntimeError(
                f"Capturing a CUDA graph has failed ({error}), after which the GPU's state cannot be "
                "trusted. Pass compiled=False."
            ) from error

    def __call__(self) -> None:
        self._graph.replay()

    def repeat(self, times: int) -> None:
        for _ in range(times):
            self._graph.replay()


class _View(NamedTuple):
    """Of an intermediate result."""

    memory: int
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]


class Rerun:
    """Runs a recording's operations again, holding each intermediate result only until its last use.

    It empties the recording, to free the results that were recorded.
    """

    def __init__(self, recording: Recording) -> None:
        made: set[int] = set()
        last_use: dict[int, int] = {}
        self._calls: list[tuple[Any, Any, list[int | None], list[int]]] = []

        def detached(tensor: Tensor) -> Tensor | _View:
            if (memory := memory_of(tensor)) not in made:
                return tensor
            last_use[memory] = len(self._calls)
            return _View(memory, tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

        for call in recording.calls:
            operands = map_tensors(detached, (call.args, call.kwargs))
            results = [None if result is None else memory_of(result) for result in call.results]
            made.update(memory for memory in results if memory is not None)
            last_use.update((memory, len(self._calls)) for memory in results if memory is not None)
            self._calls.append((call.op, operands, results, []))
        for memory, index in last_use.items():
            self._calls[index][-1].append(memory)
        recording.calls.clear()

    @torch.no_grad()
    def __call__(self) -> None:
        live: dict[int, Tensor] = {}

        def attached(view: _View) -> Tensor:
            result = live[view.memory]
            empty = result.new_empty(0, dtype=view.dtype)
            return empty.set_(result.untyped_storage(), view.offset, view.shape, view.strides)

        for op, operands, results, expired in self._calls:
            args, kwargs = map_tensors(attached, operands, _View)
            outputs = zip(results, leaves_of(op(*args, **kwargs)), strict=True)
            live.update((memory, output) for memory, output in outputs if memory is not None)
            for memory in expired:
                del live[memory]
