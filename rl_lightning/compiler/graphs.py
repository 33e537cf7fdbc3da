"""Replay on a GPU: the function's kernels are captured once, and then launched as one CUDA graph."""

from collections.abc import Callable

import torch

from rl_lightning.compiler.toolchain import BuildError


class GraphReplay:
    """Capturing runs the function's Python, but none of its kernels, so it changes no tensor."""

    uses_team = uses_torch_threads = False

    def __init__(self, function: Callable[[], None], device: torch.device) -> None:
        self._graph = torch.cuda.CUDAGraph()
        try:
            # Other threads, such as NCCL's watchdog, may go on using the GPU meanwhile.
            with (
                torch.cuda.device(device),
                torch.cuda.graph(
                    self._graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local"
                ),
            ):
                function()
        except RuntimeError as error:
            raise BuildError(
                f"it cannot be captured as a CUDA graph ({str(error).splitlines()[0]})"
            ) from error

    def __call__(self) -> None:
        self._graph.replay()
