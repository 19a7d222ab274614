"""Divides a rank's threads among the processes that compute on its cores at the same time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def sharing_threads(processes: int) -> Iterator[None]:
    """Inside, torch uses this process's share of its threads.

    With more threads than cores, each operator waits for a thread that has none, which takes milliseconds.
    """
    threads = torch.get_num_threads()
    with ExitStack() as undo:
        if (share := max(1, threads // processes)) < threads:
            torch.set_num_threads(share)
            undo.callback(torch.set_num_threads, threads)
        yield
