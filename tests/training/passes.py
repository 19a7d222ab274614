"""Runs a backend on micro-batches that are each the one argument of a network."""

from collections.abc import Callable
from typing import NamedTuple

from chatflow.training.accumulate import forward_only, optimizer_step


class MicroBatch(NamedTuple):
    arguments: tuple
    loss: Callable


def update(backend, batches, loss, dummy, lr, *options):
    """One optimizer step, where `loss` takes the network's output."""
    *own, dummy = [MicroBatch((batch, *options), loss) for batch in [*batches, dummy]]
    return optimizer_step(backend, own, dummy, lr)


def infer(backend, batches, dummy, *options):
    return forward_only(backend, [(batch, *options) for batch in batches], (dummy, *options))
