"""The process of one episode of a `Command`, with the end of what it prints."""

import asyncio
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

from chatflow import keeper

_KEPT_BYTES = 65_536  # of the end of each stream
_KILL_SECONDS = 30.0  # for a keeper to kill its processes


class _Tail:
    """The end of what a process writes to a pipe."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        assert pipe
        self._pipe, self._kept, self._loop = pipe, b"", asyncio.get_running_loop()
        self.ended = self._loop.create_future()
        os.set_blocking(pipe.fileno(), False)
        self._loop.add_reader(pipe, self._read)

    def text(self) -> str:
        return self._kept.decode(errors="replace")

    def close(self) -> None:
        for _ in range(16):  # a pipe holds at most 1 MiB
            self._read()
        self._loop.remove_reader(self._pipe)
        self._pipe.close()

    def _read(self) -> None:
        with suppress(BlockingIOError):
            if data := os.read(self._pipe.fileno(), _KEPT_BYTES):
                self._kept = (self._kept + data)[-_KEPT_BYTES:]
            elif not self.ended.done():
                self._loop.remove_reader(self._pipe)
                self.ended.set_result(None)


class CommandProcess:
    """One run of a command, under a keeper that kills whatever it leaves behind.

    asyncio's own subprocess class does not fit: it takes a thread for each process, and would kill the keeper.
    """

    def __init__(self, command: list[str], folder: str, env: Mapping[str, str], stdin: bytes) -> None:
        with tempfile.TemporaryFile() as file:  # a pipe would have to be fed, for as long as the process lives
            file.write(stdin)
            file.seek(0)
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper.__file__, str(os.getpid()), *command],
                stdin=file,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=folder,
                env=env,
                start_new_session=True,  # Ctrl-C is for the driver, which may still finish its step
            )
        self.stdout, self.stderr = _Tail(self._keeper.stdout), _Tail(self._keeper.stderr)

    async def finish(self) -> int:
        """The exit status. A cancellation kills the processes, and is raised once they are gone."""
        cancelled, deadline = None, math.inf
        try:
            while self._keeper.poll() is None and time.monotonic() < deadline:
                try:
                    if self.stdout.ended.done():  # the keeper holds the pipe, so it is exiting
                        await asyncio.sleep(0.001)
                    else:
                        await asyncio.wait([self.stdout.ended], timeout=1.0)
                except asyncio.CancelledError as error:
                    cancelled, deadline = error, min(deadline, time.monotonic() + _KILL_SECONDS)
                if cancelled:
                    self._keeper.terminate()
        finally:
            self._keeper.terminate()
            self.stdout.close()
            self.stderr.close()
        if cancelled:
            raise cancelled
        return self._keeper.returncode
