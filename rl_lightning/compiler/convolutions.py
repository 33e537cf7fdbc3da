"""A small 2-D convolution and its gradients, as copies and matrix products on tensors made for the purpose.

Each function returns kernels. `multiply(out, left, right, bias)` gives those of one product.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl_lightning.compiler.loops import Kernel, accumulate, copy, pointwise

Multiply = Callable[[Tensor, Tensor, Tensor, Tensor | None], list[Kernel]]

# Beyond this, the patches no longer stay in the cache and PyTorch's own convolution is quicker.
_MOST_PATCH_ELEMENTS = 2**20


class Convolution:
    """Images are padded with their channels last, so that a row of a patch is one run of memory."""

    def __init__(self, arguments: dict[str, Any], outputs: Tensor, multiply: Multiply) -> None:
        self._images, self._weight = arguments["input"], arguments["weight"]
        self._stride, self._padding = (2 * list(arguments[name]) for name in ("stride", "padding"))
        self._multiply = multiply
        count, self._filters, height, width = outputs.shape
        _, channels, *kernel = self._weight.shape
        self._patch_shape = (count, height, width, *kernel, channels)
        self._rows = count * height * width

    @staticmethod
    def covers(arguments: dict[str, Any], outputs: Tensor) -> bool:
        weight = arguments["weight"]
        return (
            weight.dim() == 4
            and weight.dtype == torch.float32
            and not arguments["transposed"]
            and arguments["groups"] == 1
            and set(arguments["dilation"]) == {1}
            and 0 < outputs[:, 0].numel() * max(weight[0].numel(), len(weight)) <= _MOST_PATCH_ELEMENTS
        )

    def forward(self, out: Tensor, bias: Tensor | None) -> list[Kernel]:
        kernels: list[Kernel] = []
        patches, filters = self._patches(kernels), _as_rows(self._weight, len(self._weight), kernels)
        result = _channels_last(out)
        if not result.is_contiguous():
            result = result.new_empty(result.shape)
        row = None if bias is None else bias[None]
        kernels += self._multiply(result.view(self._rows, -1), patches, filters.T, row)
        return (
            kernels if result.data_ptr() == out.data_ptr() else [*kernels, copy(_channels_last(out), result)]
        )

    def backward(
        self, gradient: Tensor, of_images: Tensor | None, of_weight: Tensor | None, of_bias: Tensor | None
    ) -> list[Kernel]:
        kernels: list[Kernel] = []
        rows = _as_rows(gradient, self._rows, kernels)
        if of_bias is not None:
            kernels += accumulate(of_bias[None], rows)
        if of_weight is not None:
            patches, target = self._patches(kernels), _channels_last(of_weight)
            result = rows.new_empty(self._filters, patches.shape[1])
            kernels += [
                *self._multiply(result, rows.T, patches, None),
                copy(target, result.view(target.shape)),
            ]
        if of_images is not None:
            filters, patches = (
                _as_rows(self._weight, self._filters, kernels),
                rows.new_empty(self._patch_shape),
            )
            kernels += self._multiply(patches.view(self._rows, -1), rows, filters, None)
            padded, inside = self._canvas()
            windows = self._windows(padded)
            kernels.append(pointwise(padded, "0"))
            for row in range(self._patch_shape[3]):
                for column in range(self._patch_shape[4]):  # At one offset, no two windows overlap.
                    target, part = (each[:, :, :, row, column] for each in (windows, patches))
                    kernels.append(pointwise(target, "{total} + {part}", total=target, part=part))
            kernels.append(copy(_channels_last(of_images), inside))
        return kernels

    def _canvas(self) -> tuple[Tensor, Tensor]:
        """Zeros in the shape of the padded images, and the part of them that the images cover."""
        (count, channels, height, width), (top, left) = self._images.shape, self._padding[:2]
        padded = self._images.new_zeros(count, height + 2 * top, width + 2 * left, channels)
        return padded, padded[:, top : top + height, left : left + width]

    def _windows(self, padded: Tensor) -> Tensor:
        image, row, column, channel = padded.stride()
        strides = (image, row * self._stride[0], column * self._stride[1], row, column, channel)
        return padded.as_strided(self._patch_shape, strides)

    def _patches(self, kernels: list[Kernel]) -> Tensor:
        """A row for each place of the output, holding all that the filters see there."""
        padded = _channels_last(self._images)
        if any(self._padding) or not padded.is_contiguous():
            padded, inside = self._canvas()
            kernels.append(copy(inside, _channels_last(self._images)))
        patches = padded.new_empty(self._patch_shape)
        kernels.append(copy(patches, self._windows(padded)))
        return patches.view(self._rows, -1)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1)


def _as_rows(tensor: Tensor, rows: int, kernels: list[Kernel]) -> Tensor:
    source = dense = _channels_last(tensor)
    if not source.is_contiguous():
        dense = source.new_empty(source.shape)
        kernels.append(copy(dense, source))
    return dense.view(rows, -1)
