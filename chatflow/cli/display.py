"""Shows warnings and errors on standard error, and notices on standard output."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from chatflow.config.scrubbing import scrub
from chatflow.records.text import as_text


def warn(*warnings: str) -> None:
    for warning in warnings:
        print(f"warning: {as_text(scrub(warning))}", file=sys.stderr, flush=True)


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
