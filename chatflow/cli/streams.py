"""Keeps a command going when its standard output or error cannot be written."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO


class LossyStream:
    """A text stream that drops what it cannot write, as on a full disk or a closed pipe, and tries what comes later."""

    def __init__(self, stream: TextIO | None) -> None:
        """Python has None for a stream that was closed when the process began."""
        self._stream = stream or open(os.devnull, "w")  # noqa: SIM115
        self._dropping = threading.Lock()
        self.error: OSError | None = None
        """Why text was last dropped."""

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
        except OSError as error:
            self.error = error
            with self._dropping, suppress(OSError):
                self._drop_buffer()

    def _drop_buffer(self) -> None:
        """Python keeps what it could not write, and would fail over it again as the process exits."""
        number = self._stream.fileno()
        original = os.dup(number)
        try:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), number)
            self._stream.flush()
        finally:
            os.dup2(original, number)
            os.close(original)


@contextmanager
def lossy_streams() -> Iterator[LossyStream]:
    """Makes both standard streams lossy, and gives the output."""
    with redirect_stdout(LossyStream(sys.stdout)) as output, redirect_stderr(LossyStream(sys.stderr)) as errors:
        try:
            yield output
        finally:
            output.flush()
            errors.flush()
