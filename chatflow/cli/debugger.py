"""Enters pdb at the first call of chosen functions, and where an error was raised."""

import bdb
import functools
import inspect
import pdb
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from chatflow.records.errors import RunFailed


@contextmanager
def debugging(functions: Iterable[Callable[..., Any]]) -> Iterator[None]:
    """Stops once, in whichever of `functions` the block calls first."""
    waiting = set(map(_code, functions))

    def watch(frame: FrameType, event: str, _: Any) -> Any:
        if frame.f_code not in waiting:
            return None
        waiting.clear()
        debugger = pdb.Pdb()
        debugger.set_trace(frame)
        return debugger.trace_dispatch

    before = sys.gettrace(), threading.gettrace()
    sys.settrace(watch)
    threading.settrace(watch)  # async reward functions have a thread of their own
    try:
        try:
            yield
        finally:
            sys.settrace(before[0])
            threading.settrace(before[1])
    except RunFailed as failure:
        error: BaseException = failure
        while isinstance(error, RunFailed) and error.__cause__:
            error = error.__cause__
        if not isinstance(failure.__context__, bdb.BdbQuit):
            print(f"It raised {error!r}", flush=True)
            pdb.post_mortem(error.__traceback__)
        raise


def _code(function: Any) -> CodeType | None:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _code(function.func)
    return getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)
