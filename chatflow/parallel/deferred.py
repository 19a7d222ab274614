"""A placeholder for a stacked weight whose parts are still in their files, until a rank knows which it needs."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_READ = "chatflow_read_part"


def deferred_stack(count: int, read: Callable[[int], Tensor]) -> nn.Parameter:
    """A parameter with the shape and dtype of `count` parts in a stack. It takes no memory, and holds NaN."""
    first = read(0)
    parameter = nn.Parameter(first.new_full((), torch.nan).expand(count, *first.shape))
    vars(parameter)[_READ] = read
    return parameter


def values_of(parameter: Tensor, parts: slice | None = None) -> Tensor:
    """The values of any parameter, or those of some `parts` along its first dimension. A deferred one stays so."""
    if (read := vars(parameter).get(_READ)) is None:
        return parameter.data if parts is None else parameter.data[parts]
    indices = range(len(parameter))[parts or slice(None)]
    stack = parameter.data.new_empty(len(indices), *parameter.shape[1:])
    for place, index in enumerate(indices):
        stack[place] = read(index)
    return stack


def settle(parameter: Tensor, parts: slice | None = None) -> None:
    """Reads a deferred parameter's values into it. With `parts`, any parameter keeps only those."""
    if parts is not None or _READ in vars(parameter):
        values = values_of(parameter, parts)
        is_view = values.untyped_storage().resizable() and values.nbytes < values.untyped_storage().nbytes()
        parameter.data = values.clone() if is_view else values  # a map of a file is not resizable, and costs nothing
        vars(parameter).pop(_READ, None)
