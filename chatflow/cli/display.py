"""What the commands' output shares: warnings on standard error, notices on standard output, and tables."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from chatflow.config.scrubbing import scrub
from chatflow.records.text import as_text


def warn(*warnings: str) -> None:
    for warning in warnings:
        print(f"warning: {as_text(scrub(warning))}", file=sys.stderr, flush=True)


class _Handler(logging.Handler):
    """A logging handler that prints to whatever the standard streams are at that moment."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            warn(record.getMessage())
        else:
            print(as_text(record.getMessage()), flush=True)


@contextmanager
def messages() -> Iterator[None]:
    """Prints what chatflow logs inside the block, and keeps it from the root logger's handlers."""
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


def table_lines(rows: Sequence[Sequence[str]], align: str | None = None) -> list[str]:
    """Pads the cells into columns. `align` has `<` or `>` for each column, and by default all are flush left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(align or "<" * len(widths), widths, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]
