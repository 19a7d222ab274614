"""Carries the warnings of a worker to the driver, which shows them and writes them to the run's log."""

import logging
from collections import deque
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

MAX_WARNINGS = 100  # of one call, on one rank and on all of its ranks together
Method = TypeVar("Method", bound=Callable[..., Any])
_pending: deque[str] = deque()


class Warned(NamedTuple):
    """A rank's answer, with the warnings since its previous one."""

    answer: Any
    warnings: list[str]


class Collector(logging.Handler):
    """A worker's handler, which keeps its warnings for its next answer."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING and len(_pending) <= MAX_WARNINGS:
            _pending.append(record.getMessage())


def sends_warnings(method: Method) -> Method:
    """Marks an actor's method that returns an answer, or an answer and a payload."""

    @wraps(method)
    def wrapped(*args: Any) -> Any:
        result = method(*args)
        if not (warnings := [_pending.popleft() for _ in range(len(_pending))]):
            return result
        return (Warned(result[0], warnings), result[1]) if isinstance(result, tuple) else Warned(result, warnings)

    return cast(Method, wrapped)


def log_warnings(answer: Any, seen: set[str]) -> Any:
    """Logs those of an answer's warnings that no other rank has given in this call, and returns the bare answer."""
    if not isinstance(answer, Warned):
        return answer
    for warning in answer.warnings:
        if warning not in seen and len(seen) <= MAX_WARNINGS:
            seen.add(warning)
            shown = warning if len(seen) <= MAX_WARNINGS else "this call's further warnings are left out"
            logging.getLogger("chatflow").warning("%s", shown)
    return answer.answer
