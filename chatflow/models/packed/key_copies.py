"""Copies of a shared prefix's keys and values, which last only as long as the kernel that reads them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

Views = TypeVar("Views")


class KeyCopies(Generic[Views]):
    """A maker of copies of one layer's keys and values, for attention kernels to read.

    A kernel saves its inputs for the backward pass, so it would hold a prefix's keys once for each row, while the
    token budget counts them once. Here the backward pass copies them again instead.
    """

    def __init__(self, key: Tensor, value: Tensor, view: Callable[[Tensor], Views], checkpointed: bool) -> None:
        """`view` arranges the keys, and the values, for copying. `checkpointed` is whether the layer is recomputed."""
        self._dtype = key.dtype
        self._originals = self._sources = [view(x.detach()) for x in (key, value)]
        if torch.is_grad_enabled():
            # Copying from float32 makes autograd add up the gradients of the copies in float32.
            self._sources = [view(x.float()) for x in (key, value)]
        # Activation checkpointing already drops all that a layer saves, by hooks that ours would override.
        self._copies_again = torch.is_grad_enabled() and not checkpointed

    @contextmanager
    def made_by(self, copy: Callable[[Views], Tensor]) -> Iterator[list[Tensor]]:
        """The keys and values as `copy` gives them, in new memory. What is computed inside does not keep them."""
        copies = [copy(source).to(self._dtype).contiguous() for source in self._sources]
        if not self._copies_again:
            yield copies
            return
        recipes = {id(_base(made)): partial(copy, views) for made, views in zip(copies, self._originals, strict=True)}
        with torch.autograd.graph.saved_tensors_hooks(partial(_save, recipes), lambda load: load()):
            yield copies


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _save(recipes: dict[int, "partial[Tensor]"], tensor: Tensor) -> Callable[[], Tensor]:
    """A function that gives the tensor back: by its recipe if it is a copy or a view of one, or else by keeping it."""
    recipe = recipes.get(id(_base(tensor)))
    if recipe is None:
        kept = tensor.detach()  # an output that kept its graph would form a cycle
        return lambda: kept
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return lambda: recipe().contiguous().as_strided(*layout)
