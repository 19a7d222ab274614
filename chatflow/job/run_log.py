"""Writes `run.log`: every notice, warning and restart of a run's jobs, and how each job ended, with the time."""

import logging
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from chatflow.config.scrubbing import scrub
from chatflow.records.errors import ChatflowError, Stopped
from chatflow.records.run_files import LOG
from chatflow.records.text import as_text
from chatflow.storage import outages
from chatflow.storage.append_log import AppendLog
from chatflow.storage.folder import Folder
from chatflow.storage.lease import Lease

MAX_ENTRY_CHARACTERS = 20_000
MAX_UNWRITTEN_ENTRIES = 10_000
_RETRY_SECONDS = 5.0


class RunLog(logging.Handler):
    """The handler behind `run.log`. It keeps its entries until `open` gives it the run's folder.

    A thread does the writing, so slow or full storage never holds up a job, or the storage code that has a warning.
    """

    def __init__(self) -> None:
        super().__init__()
        self._unwritten: deque[bytes] = deque(maxlen=MAX_UNWRITTEN_ENTRIES)
        self._wake, self._closing = threading.Event(), threading.Event()
        self._writer: threading.Thread | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self.add(record.levelname.lower(), record.getMessage())

    def add(self, level: str, message: str) -> None:
        """An entry's further lines are indented, so no message can pass for another entry."""
        message = scrub(message)
        if len(message) > MAX_ENTRY_CHARACTERS:
            message = f"{message[: MAX_ENTRY_CHARACTERS // 2]} … {message[-MAX_ENTRY_CHARACTERS // 2 :]}"
        now, text = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), as_text(message).replace("\n", "\n    ")
        self._unwritten.append(f"{now} {level}: {text}\n".encode(errors="backslashreplace"))
        self._wake.set()

    def open(self, folder: Folder, lease: Lease) -> None:
        """Begins to write, unless it has. Call it once the folder holds a run that this job will go on with."""
        if self._writer is None:
            arguments = AppendLog(folder, LOG), lease
            self._writer = threading.Thread(target=self._write, args=arguments, name="chatflow-log", daemon=True)
            self._writer.start()

    def finish(self) -> None:
        """Waits until what can be written has been."""
        self._closing.set()
        self._wake.set()
        if self._writer:
            self._writer.join()

    def _write(self, file: AppendLog, lease: Lease) -> None:
        entries: list[bytes] = []
        is_last = False
        while not is_last:
            self._wake.wait(_RETRY_SECONDS if entries else None)
            self._wake.clear()
            is_last = self._closing.is_set()
            entries += [self._unwritten.popleft() for _ in range(len(self._unwritten))]
            del entries[:-MAX_UNWRITTEN_ENTRIES]
            if lease.was_taken:
                return
            with suppress(ChatflowError):
                file.append(b"".join(entries))
                entries = []
        with suppress(ChatflowError):
            file.join()


@contextmanager
def run_log() -> Iterator[RunLog]:
    """Logs the `chatflow` logger's records during the block, and the exception that ends it."""
    logger, log = logging.getLogger("chatflow"), RunLog()
    logger.addHandler(log)
    try:
        yield log
    except ChatflowError as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # stopped at once, so the log waits out no outage either
            outages.interrupted.set()
        log.add("info" if isinstance(error, Stopped) else "error", str(error))
        raise
    except Exception:
        log.add("error", traceback.format_exc())
        raise
    finally:
        logger.removeHandler(log)
        try:
            log.finish()
        finally:
            outages.interrupted.clear()
