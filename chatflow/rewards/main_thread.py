"""Lets a reward function call math-verify from any thread.

math-verify limits its time with a signal, so off the main thread it raises, and a function that catches the error
scores right answers 0. Turning the limit off will not do: only a signal interrupts the integer arithmetic of
9^{9^{9^9}}, which holds the GIL. So its limited work goes to the main thread, which is waiting for the calls anyway.
"""

import functools
import importlib
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any

from chatflow.rewards.call_runner import CallResult, CallRunner
from chatflow.user_code import Job

_active: list["MathVerifyRunner"] = []  # those whose calls are running off the main thread


def may_limit_time() -> bool:
    """Whether this thread can pass math-verify a time limit."""
    return _on_main_thread() or bool(_active)


class MathVerifyRunner(CallRunner):
    """A `CallRunner` whose calls can use math-verify on whichever thread they run."""

    _has_main_thread = False
    _to_caller: Callable[[Job], None]
    _waiting: list[Future[Any]]

    def run(self, calls: Sequence[Callable[[], Any]], retries: int) -> Generator[CallResult, None, None]:
        if self._runs_on == "caller" and _on_main_thread():
            yield from super().run(calls, retries)
            return
        _redirect_math_verify()
        self._has_main_thread, self._waiting = _on_main_thread(), []
        _active.append(self)
        try:
            yield from super().run(calls, retries)
        finally:
            _active.remove(self)
            for future in self._waiting:  # or a call that has timed out would wait for ever
                future.cancel()

    async def _supervise(
        self, calls: Sequence[Callable[[], Any]], retries: int, to_caller: Callable[[CallResult | Job], None]
    ) -> None:
        self._to_caller = to_caller
        await super()._supervise(calls, retries, to_caller)

    def run_limited(self, limited: Callable[[], Any], unlimited: Callable[[], Any]) -> Any:
        """Runs `limited` on the main thread, or `unlimited` here if the main thread is not chatflow's to use."""
        if not self._has_main_thread:
            return unlimited()
        future: Future[Any] = Future()

        def job() -> None:
            try:
                future.set_result(limited())
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # math-verify's timeout is no Exception
                future.set_exception(error)

        self._waiting.append(future)
        if self in _active:
            self._to_caller(job)
        else:
            future.cancel()
        return future.result()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@functools.cache
def _redirect_math_verify() -> None:
    """Wraps math-verify's `timeout` decorator. It acts as before unless a `MathVerifyRunner` is running calls."""
    try:
        original = importlib.import_module("math_verify.utils").timeout  # now, as a function may import it lazily
    except ImportError:
        return

    def timeout(*limit: Any, **named_limit: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                unlimited = functools.partial(function, *args, **kwargs)
                limited = original(*limit, **named_limit)(unlimited)
                runners = [] if _on_main_thread() else _active[-1:]
                return runners[0].run_limited(limited, unlimited) if runners else limited()

            return call

        return decorate

    for name, module in list(sys.modules.items()):
        if name.startswith("math_verify.") and vars(module).get("timeout") is original:
            vars(module)["timeout"] = timeout
