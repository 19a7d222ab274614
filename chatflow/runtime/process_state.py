"""Puts back the process-wide state that a run changes, so that `chatflow.run` can be called from a user's program."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def preserving_environment() -> Iterator[None]:
    """Undoes every change to `os.environ` that the block makes."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
