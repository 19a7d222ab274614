"""Shows warnings and errors on standard error, and notices on standard output."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def as_text(text: str) -> str:
    """Escapes control characters, so that a prompt or a completion cannot drive the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def warn(*warnings: str) -> None:
    for warning in warnings:
        print(f"warning: {as_text(warning)}", file=sys.stderr, flush=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            warn(record.getMessage())
        else:
            print(as_text(record.getMessage()), flush=True)


@contextmanager
def messages() -> Iterator[None]:
    logger, handler = logging.getLogger("chatflow"), _Handler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


class _Outliving:
    """A stream that discards its text once its pipe has no reader."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._guarded():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._guarded():
            self._stream.flush()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def outliving_readers() -> Iterator[None]:
    """A command, and above all a run, goes on when the `head` or `tee` behind it has ended."""
    with redirect_stdout(_Outliving(sys.stdout)) as output, redirect_stderr(_Outliving(sys.stderr)):
        try:
            yield
        finally:
            output.flush()
