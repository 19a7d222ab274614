"""Runs a survey of a dataset's rows on all cores, with a progress bar."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from chatflow.records.errors import Refused
from chatflow.runtime.cores import usable_cores
from chatflow.tokenization.survey import Findings, Survey

_FIRST_ROWS = 64  # are read in this process. They compile the template, and show how long a row takes
_TASK_SECONDS = 0.25
_POOL_SECONDS = 1.0  # of work, below which starting processes does not pay
_LOG_SECONDS = 10.0

_survey: Survey  # of a worker process


def check_rows(survey: Survey) -> Findings:
    """Refuses the first bad row, in the order of the rows."""
    findings = Findings()
    with _progress(len(survey.dataset)) as show, closing(_read(survey)) as parts:
        for done, part in parts:
            findings.extend(part)
            show(done)
    return findings


def _read(survey: Survey) -> Generator[tuple[int, Findings], None, None]:
    """Yields how many rows are done, with the findings of the newest."""
    rows = len(survey.dataset)
    warm, timed = min(rows, _FIRST_ROWS // 2), min(rows, _FIRST_ROWS)
    yield warm, survey.read(0, warm)
    started = time.perf_counter()
    part = survey.read(warm, timed)
    row_seconds = max(time.perf_counter() - started, 1e-6) / max(timed - warm, 1)
    yield timed, part

    size = min(max(int(_TASK_SECONDS / row_seconds), 1), 4096)
    starts = range(timed, rows, size)
    stops = [min(start + size, rows) for start in starts]
    workers = min(usable_cores(), len(starts))
    can_fork = "fork" in multiprocessing.get_all_start_methods() and not multiprocessing.current_process().daemon
    if workers < 2 or not can_fork or (rows - timed) * row_seconds < _POOL_SECONDS:
        yield from zip(stops, map(survey.read, starts, stops), strict=True)
        return
    # A forked process has the tokenizer and the rows' file. Any other would spend seconds on importing transformers.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _begin_worker, (survey,))
    try:
        with _one_thread_a_tokenizer():
            parts = pool.map(_read_in_worker, starts, stops)
        yield from zip(stops, parts, strict=True)
    except BrokenProcessPool:
        raise Refused("a process that was checking the rows was killed, most likely for want of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _one_thread_a_tokenizer() -> Iterator[None]:
    """A fork has none of the threads that a tokenizer may have started, and would wait for them for ever."""
    before = os.environ.get(name := "TOKENIZERS_PARALLELISM")
    os.environ[name] = "false"
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


def _begin_worker(survey: Survey) -> None:
    global _survey
    _survey = survey
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _read_in_worker(start: int, stop: int) -> Findings:
    return _survey.read(start, stop)


@contextmanager
def _progress(rows: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and elsewhere a line every few seconds."""
    console, logged = Console(stderr=True), time.monotonic()
    columns = TextColumn("checking rows"), BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn()
    options = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    bar = Progress(*columns, console=console, transient=True, **options)  # type: ignore[arg-type]
    task = bar.add_task("", total=rows)

    def log(done: int) -> None:
        nonlocal logged
        if time.monotonic() - logged > _LOG_SECONDS:
            logging.getLogger("chatflow").info("Checked %s of %s rows.", f"{done:,}", f"{rows:,}")
            logged = time.monotonic()

    if not console.is_terminal:
        yield log
        return
    with bar:
        yield lambda done: bar.update(task, completed=done, refresh=True)
