"""Slowing the garbage collector bounds the garbage, and leaves a caller's process as it was."""

import gc
import weakref

import pytest

from chatflow.runtime.allocator import collecting_seldom


class Cycle:
    def __init__(self):
        self.me = self


def test_garbage_does_not_pile_up_with_the_data():
    with collecting_seldom():
        first = weakref.ref(Cycle())
        for _ in range(300_000):
            Cycle()
        assert first() is None


def test_the_thresholds_come_back_after_an_error():
    before = gc.get_threshold()
    with pytest.raises(KeyError), collecting_seldom():
        assert gc.get_threshold() > before
        raise KeyError
    assert gc.get_threshold() == before
