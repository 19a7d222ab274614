"""Linear layers on a CPU, with their weights copied into the order in which oneDNN reads them."""

import itertools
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
# A large weight, such as the head, is packed in pieces, which fit into the memory that the gradients have left free.
_PIECE_BYTES = 24 * 2**20
_PANEL = 192  # columns, which is a multiple of each width in which oneDNN packs them
_POINTWISE = ([0, 0], [1, 1], [1, 1], 1)  # a convolution's padding, stride, dilation and groups

Layer = Callable[[Tensor], Tensor]


def prepacked_linear(linears: list[Any], rows: int) -> Layer:
    """Layers with one input, as one gemm whose outputs lie side by side. It is fastest for about `rows` rows."""
    transposed = type(getattr(linears[0], "base_layer", linears[0])) is Conv1D
    weights = [merged_weight(linear).T if transposed else merged_weight(linear) for linear in linears]
    weight = torch.cat(weights) if len(weights) > 1 else contiguous(weights[0])
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    columns = max(_PIECE_BYTES // weight[0].nbytes // _PANEL, 1) * _PANEL
    pieces = [
        (_convolution if rows <= SMALL_BATCH_ROWS else _gemm)(
            part, None if bias is None else bias[at : at + columns], rows
        )
        for at, part in zip(itertools.count(0, columns), weight.split(columns), strict=False)
    ]
    prepacked = _side_by_side(pieces)
    if rows > SMALL_BATCH_ROWS:
        return prepacked
    # A convolution takes no more rows than it was made for, so a prompt or a lone row goes through the layers.
    plain, width = _side_by_side([current_forward(linear) for linear in linears]), weight.shape[1]
    return lambda x: prepacked(x) if width < x.numel() <= rows * width else plain(x)


def _side_by_side(layers: list[Layer]) -> Layer:
    return layers[0] if len(layers) == 1 else lambda x: torch.cat([layer(x) for layer in layers], -1)


def _gemm(weight: Tensor, bias: Tensor | None, rows: int) -> Layer:
    prepacked, gemm = torch.ops.mkldnn._reorder_linear_weight(weight, rows), torch.ops.mkldnn._linear_pointwise.default
    return lambda x: gemm(x, prepacked, bias, "none", [], "")


def _convolution(weight: Tensor, bias: Tensor | None, rows: int) -> Layer:
    """The gemm as a 1 x 1 convolution, whose narrower panels of weights stream faster from memory.

    oneDNN chooses that layout for one number of rows, and for another may convert the weights in every call, at
    fifty times the cost. So fewer rows are padded.
    """
    columns, width = weight.shape
    shape, strides = (1, width, rows, 1), (rows * width, 1, width, width)  # an image with its channels last
    prepacked = torch.ops.mkldnn._reorder_convolution_weight(weight[:, :, None, None], *_POINTWISE, shape)
    convolve = torch.ops.mkldnn._convolution_pointwise.default

    def layer(x: Tensor) -> Tensor:
        given = x.numel() // width
        padded = x if given == rows else functional.pad(x.reshape(given, -1), (0, 0, 0, rows - given))
        image = padded.contiguous().as_strided(shape, strides)
        output: Tensor = convolve(image, prepacked, bias, *_POINTWISE, "none", [], "")
        return output.as_strided((given, columns), (columns, 1)).view(*x.shape[:-1], -1)

    return layer
