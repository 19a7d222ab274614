"""Linear layers on a CPU, with their weights copied into the order in which oneDNN reads them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from chatflow.kernels.cpu_matmul import contiguous
from chatflow.models.lora import merged_weight
from chatflow.parallel.forwards import current_forward

SMALL_BATCH_ROWS = 16
"""Weights that are prepacked for at most this many rows are of no use to more."""
_POINTWISE = ([0, 0], [1, 1], [1, 1], 1)  # a convolution's padding, stride, dilation and groups


def prepacked_linear(linears: list[Any], rows: int) -> Callable[[Tensor], Tensor]:
    """Layers with one input, as one gemm whose outputs lie side by side. It is fastest for about `rows` rows."""
    transposed = type(getattr(linears[0], "base_layer", linears[0])) is Conv1D
    weights = [merged_weight(linear).T if transposed else merged_weight(linear) for linear in linears]
    weight = torch.cat(weights) if len(weights) > 1 else contiguous(weights[0])
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    if rows <= SMALL_BATCH_ROWS:
        return _Convolution(linears, weight, bias, rows)
    prepacked, gemm = torch.ops.mkldnn._reorder_linear_weight(weight, rows), torch.ops.mkldnn._linear_pointwise.default
    return lambda x: gemm(x, prepacked, bias, "none", [], "")


class _Convolution:
    """The gemm as a 1 x 1 convolution, whose narrower panels of weights stream faster from memory.

    oneDNN chooses that layout for one number of rows, and for another may convert the weights in every call, at
    fifty times the cost. So fewer rows are padded, and a prompt or a lone row goes through the layers themselves.
    """

    def __init__(self, linears: list[Any], weight: Tensor, bias: Tensor | None, rows: int) -> None:
        self._forwards, self._bias, self._rows = [current_forward(linear) for linear in linears], bias, rows
        self._columns, self._width = weight.shape
        width = self._width
        self._image = (1, width, rows, 1), (rows * width, 1, width, width)  # the shape and strides of channels last
        self._weight = torch.ops.mkldnn._reorder_convolution_weight(
            weight[:, :, None, None], *_POINTWISE, self._image[0]
        )
        self._convolve = torch.ops.mkldnn._convolution_pointwise.default

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.numel() // self._width
        if not 1 < rows <= self._rows:
            outputs = [forward(x) for forward in self._forwards]
            return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
        padded = x if rows == self._rows else functional.pad(x.reshape(rows, -1), (0, 0, 0, self._rows - rows))
        image = padded.contiguous().as_strided(*self._image)
        output: Tensor = self._convolve(image, self._weight, self._bias, *_POINTWISE, "none", [], "")
        return output.as_strided((rows, self._columns), (self._columns, 1)).view(*x.shape[:-1], -1)
