"""Pausing the garbage collector leaves a caller's process as it was."""

import gc
import weakref

import pytest

from chatflow.runtime.allocator import uncollected


class Cycle:
    def __init__(self):
        self.me = self


@pytest.mark.parametrize("collecting", [True, False])
def test_the_collector_is_restored_after_an_error_and_still_finds_the_garbage(collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        with pytest.raises(KeyError), uncollected():
            assert not gc.isenabled()
            garbage = weakref.ref(Cycle())
            raise KeyError
        assert gc.isenabled() == collecting
    finally:
        gc.enable()
    gc.collect()
    assert garbage() is None
