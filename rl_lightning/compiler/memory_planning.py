"""Lets a large intermediate result take the memory of one that is no longer needed, which is still cached."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from rl_lightning.compiler.loops import Kernel
from rl_lightning.compiler.operands import tensors_of
from rl_lightning.compiler.recording import Call, memory_of

_BYTES_WORTH_REUSING = 2**15


def private_results(calls: Sequence[Call]) -> dict[int, int]:
    """The size, by address, of each large result that nothing but `calls` still refers to.

    Whatever the recorded function has returned or put aside must keep its own memory.
    """
    results = (result for call in calls for result in call.results if result is not None)
    large = [result for result in results if result.untyped_storage().nbytes() >= _BYTES_WORTH_REUSING]
    if not large:
        return {}
    held = Counter(map(memory_of, _tensors(calls)))
    lone = torch.empty(1)
    others = _users(lone) - 1
    return {
        memory_of(result): result.untyped_storage().nbytes()
        for result in large
        if _users(result) == held[memory_of(result)] + others
    }


def plan_moves(
    kernels: Sequence[Kernel], sizes: dict[int, int], left_to_torch: Sequence[Call]
) -> dict[int, int]:
    """How many bytes to move each of the results in `sizes`, by address. PyTorch's operands stay."""
    if not sizes:
        return {}
    fixed = set(map(memory_of, _tensors(left_to_torch)))
    uses = [
        [
            memory
            for memory in dict.fromkeys(map(memory_of, kernel.tensors))
            if memory in sizes and memory not in fixed
        ]
        for kernel in kernels
    ]
    last_use = {memory: index for index, memories in enumerate(uses) for memory in memories}
    moves: dict[int, int] = {}
    free: defaultdict[int, list[int]] = defaultdict(list)
    for index, memories in enumerate(uses):
        for memory in memories:
            if memory not in moves:
                moves[memory] = free[sizes[memory]].pop() - memory if free[sizes[memory]] else 0
        for memory in memories:
            if last_use[memory] == index:
                free[sizes[memory]].append(memory + moves[memory])
    return moves


def _tensors(calls: Sequence[Call]) -> Iterable[Tensor]:
    return {id(tensor): tensor for call in calls for tensor in tensors_of(call)}.values()


def _users(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
