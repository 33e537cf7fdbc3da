"""The kernels of operations that reduce, index or join. Each function gives None where it has none."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl_lightning.compiler.loops import (
    C_TYPES,
    Kernel,
    accumulate,
    along,
    copy,
    copy_at,
    pick_blocks,
    pointwise,
)
from rl_lightning.compiler.row_kernels import softmax_of_rows

# Doubles have no wider type to be added up in, so their long sums need PyTorch's pairwise order.
_MOST_DOUBLES_IN_A_SUM = 2**10
_CHECK_INDEX = "if ({1} < 0 || {1} >= size) return 1; "

Arguments = dict[str, Any]
Kernels = list[Kernel] | None


def _kept_shape(source: Tensor, dims: list[int] | None) -> list[int]:
    reduced = {dim % source.dim() for dim in dims or range(source.dim())}
    return [1 if dim in reduced else size for dim, size in enumerate(source.shape)]


def _sum(out: Tensor, arguments: Arguments) -> Kernels:
    source = arguments["self"]
    if out.dtype == torch.bool or not torch.can_cast(source.dtype, out.dtype):
        return None
    if out.dtype == torch.float64 and source.numel() > _MOST_DOUBLES_IN_A_SUM * out.numel():
        return None
    return accumulate(out.view(_kept_shape(source, arguments.get("dim"))), source)


def _mean(out: Tensor, arguments: Arguments) -> Kernels:
    summed = _sum(out, arguments)
    count = arguments["self"].numel() // out.numel()
    return summed and [*summed, pointwise(out, "{total} / {count}", total=out, count=count)]


def _extreme(extreme: str, out: Tensor, arguments: Arguments) -> Kernels:
    source = arguments["self"]
    if not source.is_floating_point():
        return None
    return accumulate(out.view(_kept_shape(source, arguments["dim"])), source, extreme)


def _softmax(out: Tensor, arguments: Arguments, is_log: bool = False) -> Kernels:
    source = arguments["self"]
    if by_rows := softmax_of_rows(out, source, arguments["dim"], is_log):
        return by_rows
    peak, total = (out.new_empty(_kept_shape(source, [arguments["dim"]])) for _ in range(2))
    sums = [
        *accumulate(peak, source, "max"),
        pointwise(out, "exp_({x} - {peak})", x=source, peak=peak),
        *accumulate(total, out),
    ]
    if not is_log:
        return [*sums, pointwise(out, "{x} / {total}", x=out, total=total)]
    return [
        *sums,
        pointwise(total, "log_({total})", total=total),
        pointwise(out, "{x} - {peak} - {total}", x=source, peak=peak, total=total),
    ]


def _log_softmax_backward(out: Tensor, arguments: Arguments) -> Kernels:
    gradient = arguments["grad_output"]
    if out.dim() == 0:
        return None
    total = out.new_empty(_kept_shape(gradient, [arguments["dim"]]))
    return [
        *accumulate(total, gradient),
        pointwise(
            out, "{gradient} - exp_({y}) * {total}", gradient=gradient, y=arguments["output"], total=total
        ),
    ]


def _softmax_backward(out: Tensor, arguments: Arguments) -> Kernels:
    if out.dim() == 0:
        return None
    total, probabilities = out.new_empty(_kept_shape(out, [arguments["dim"]])), arguments["output"]
    return [
        pointwise(out, "{gradient} * {y}", gradient=arguments["grad_output"], y=probabilities),
        *accumulate(total, out),
        pointwise(out, "{x} - {y} * {total}", x=out, y=probabilities, total=total),
    ]


def _cumsum(out: Tensor, arguments: Arguments) -> Kernels:
    total = "double" if out.is_floating_point() else C_TYPES[out.dtype]  # As in PyTorch.
    statement = (
        f"{total} total = 0; for (i64 i = 0; i < size; i++) row[i * stride] = total += row[i * stride];"
    )
    dim = arguments["dim"]
    return [copy(out, arguments["self"]), along(dim, statement, out, out.narrow(dim, 0, 1))]


def _argmax(out: Tensor, arguments: Arguments) -> Kernels:
    source, dim = arguments["self"], arguments["dim"]
    if dim is None:
        return None
    search = (
        "i64 best = 0; for (i64 i = 1; i < size; i++) {{ auto x = row[i * stride], top = row[best * stride];"
        " if (top == top && !(x <= top)) best = i; }} {0} = best;"
    )
    return [along(dim, search, source, out.view(_kept_shape(source, [dim])))]


def _gather(out: Tensor, arguments: Arguments) -> Kernels:
    if out.dim() != arguments["self"].dim():
        return None
    statement = _CHECK_INDEX + "{0} = row[{1} * stride];"
    return [along(arguments["dim"], statement, arguments["self"], out, arguments["index"])]


def _index_select(out: Tensor, arguments: Arguments) -> Kernels:
    source, along_dim = arguments["self"], arguments["dim"] % out.dim()
    if arguments["index"].numel() == 1 and source.dim() == out.dim():
        return copy_at(arguments["index"], source, along_dim, out, is_written=False)
    block = math.prod(out.shape[along_dim + 1 :])
    if block > 1 and source.is_contiguous() and out.is_contiguous() and arguments["index"].dim() == 1:
        blocks = (each.view(-1, each.shape[along_dim], block) for each in (out, source))
        return pick_blocks(next(blocks), next(blocks), arguments["index"])
    shape = [-1 if dim == arguments["dim"] % out.dim() else 1 for dim in range(out.dim())]
    return _gather(out, arguments | {"index": arguments["index"].view(shape).expand(out.shape)})


def put_one(out: Tensor, arguments: Arguments) -> Kernels:
    """`index_copy_` with one index, as a rollout stores each step."""
    index, source = arguments["index"], arguments["source"]
    if index.numel() != 1 or not source.dim() == out.dim() > 0:
        return None
    return copy_at(index, out, arguments["dim"], source, is_written=True)


def _index(out: Tensor, arguments: Arguments) -> Kernels:
    """`table[indices]`, in which negative ones count from the end."""
    table, indices = arguments["self"], arguments["indices"]
    if len(indices) != 1 or indices[0] is None or indices[0].dtype != torch.int64:
        return None
    if not (indices[0].is_contiguous() and (indices[0].dim() == 1 or out.is_contiguous())):
        return None
    flat = indices[0].view(-1)
    rows = torch.empty_like(flat)
    picked = _index_select(out.view(len(flat), *table.shape[1:]), {"self": table, "dim": 0, "index": rows})
    return picked and [pointwise(rows, "{at} < 0 ? {at} + {size} : {at}", at=flat, size=len(table)), *picked]


def _any(out: Tensor, arguments: Arguments, extreme: str = "max") -> Kernels:
    source, dims = arguments["self"], arguments.get("dim")
    if not source.dtype == out.dtype == torch.bool or dims == []:
        return None
    kept = _kept_shape(source, [dims] if isinstance(dims, int) else dims)
    count = out.new_empty(kept, dtype=torch.int64)
    least = 1 if extreme == "max" else source.numel() // out.numel()
    return [
        *accumulate(count, source),
        pointwise(out.view(kept), "{count} >= {least}", torch.int64, count=count, least=least),
    ]


def _scatter_add(out: Tensor, arguments: Arguments) -> Kernels:
    index = arguments["index"]
    if not index.dim() == arguments["src"].dim() == out.dim():
        return None
    source = arguments["src"][tuple(map(slice, index.shape))]
    statement = _CHECK_INDEX + "row[{1} * stride] += {0};"
    return [copy(out, arguments["self"]), along(arguments["dim"], statement, out, source, index)]


def _cat(out: Tensor, arguments: Arguments) -> Kernels:
    parts, dim = arguments["tensors"], arguments["dim"]
    return list(map(copy, out.split([part.shape[dim] for part in parts], dim), parts))


def _stack(out: Tensor, arguments: Arguments) -> Kernels:
    return list(map(copy, out.unbind(arguments["dim"]), arguments["tensors"]))


def _select_backward(out: Tensor, arguments: Arguments) -> Kernels:
    selected = out.select(arguments["dim"], arguments["index"])
    return [pointwise(out, "0"), copy(selected, arguments["grad_output"])]


def _slice_backward(out: Tensor, arguments: Arguments) -> Kernels:
    sliced = torch.ops.aten.slice(out, *(arguments[name] for name in ("dim", "start", "end", "step")))
    return [pointwise(out, "0"), copy(sliced, arguments["grad_output"])]


STRUCTURED: dict[str, Callable[[Tensor, Arguments], Kernels]] = {
    "_log_softmax": functools.partial(_softmax, is_log=True),
    "_log_softmax_backward_data": _log_softmax_backward,
    "_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
    "all": functools.partial(_any, extreme="min"),
    "amax": functools.partial(_extreme, "max"),
    "amin": functools.partial(_extreme, "min"),
    "any": _any,
    "argmax": _argmax,
    "cat": _cat,
    "cumsum": _cumsum,
    "gather": _gather,
    "index": _index,
    "index_select": _index_select,
    "mean": _mean,
    "scatter_add": _scatter_add,
    "select_backward": _select_backward,
    "slice_backward": _slice_backward,
    "stack": _stack,
    "sum": _sum,
}
