"""Tells code that gives two results for one input from code that only keeps state."""

import multiprocessing
import pickle
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

import torch

T = TypeVar("T")


def in_a_fork(compute: Callable[[], T], seconds: float) -> T | None:
    """What `compute` gives in a copy of this process, or None if it fails or takes longer than `seconds`.

    Two copies start from the same state, so only what lies outside the process can make their results differ.
    """
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(compute, theirs))
    with ours:
        with theirs, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads; the time limit covers it
            child.start()
        try:
            result: T | None = pickle.loads(ours.recv_bytes()) if ours.poll(seconds) else None
        except EOFError:
            result = None
        finally:
            child.kill()
            child.join()
    return result


def _answer(compute: Callable[[], object], parent: Connection) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    parent.send_bytes(pickle.dumps(compute()))
