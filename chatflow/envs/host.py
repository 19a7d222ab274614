"""What the environments of one replica share, and how those that are left at the run's end are ended."""

import asyncio
import logging
from collections.abc import Coroutine, Hashable
from contextlib import suppress
from typing import Any, TypeVar

from chatflow.config.schema import Config
from chatflow.envs.image_reader import ImageReader
from chatflow.flow.call import log
from chatflow.tokenization.tokenizer import Tokenizer
from chatflow.user_code import AbandonedThreads, EventLoop

T = TypeVar("T")
SUBPROCESS_ADVICE = "Have the environment run whatever may not end in a subprocess, with a time limit of its own."
CLOSE_SECONDS = 10.0
"""How long the end of a run waits for its environments to close."""


class EnvHost:
    """The `EpisodeHost` of a replica's environments: their config, tokenizer, event loop and limits on threads."""

    code_owner = "an environment's"
    blocking_advice = f"Declare that method or tool without async, so that it gets a thread. {SUBPROCESS_ADVICE}"

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.loop = EventLoop("chatflow-episodes")
        self.images = ImageReader(tokenizer, config.data.max_image_pixels)
        self.threads = asyncio.Semaphore(config.episodes.concurrency)
        self.abandoned = AbandonedThreads("The environment", SUBPROCESS_ADVICE, config.faults.max_abandoned_threads)
        self.servers: dict[Hashable, Any] = {}
        """The state that adapters keep for each server across episodes, such as who holds its sessions."""
        self.playing: set[asyncio.Task[Any]] = set()
        self.is_ending = False
        self._closing: set[asyncio.Task[Any]] = set()
        self._episodes = self._paused = self._close_errors = 0

    def next_number(self) -> int:
        """Numbers a new episode, for `is_paused`."""
        self._episodes += 1
        return self._episodes

    def pause(self) -> None:
        """Notes that the episodes made so far get no turn until `resume`, as during an evaluation."""
        self._paused = self._episodes

    def resume(self) -> None:
        self._paused = 0

    def is_paused(self, number: int) -> bool:
        return number <= self._paused

    def finish(self, closing: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Runs an episode's clean-up as a task, which outlives the episode and which `close` waits for."""
        task = asyncio.create_task(closing)
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
        return task

    def note_close_error(self, cause: str) -> None:
        """Counts a failure to close. It warns of the first, and whenever the total doubles."""
        log("close_errors", 1, reduce="sum")
        self._close_errors += 1
        if self._close_errors.bit_count() == 1:
            message = "An environment failed to close, which leaves its reward as it is (%d so far): %s"
            logging.getLogger("chatflow").warning(message, self._close_errors, cause)

    def close(self) -> None:
        """Ends the episodes that are still playing, and waits up to `CLOSE_SECONDS` for their environments to close."""
        self.is_ending = True
        if not (self.playing or self._closing):
            return
        with suppress(TimeoutError):
            self.loop.submit(self._end_episodes).result(CLOSE_SECONDS)
        if left := len(self._closing) or len(self.playing):
            message = "%d environments had not closed %g s after the run's end."
            logging.getLogger("chatflow").warning(message, left, CLOSE_SECONDS)

    async def _end_episodes(self) -> None:
        for task in self.playing:
            task.cancel()
        while tasks := self.playing | self._closing:
            await asyncio.wait(tasks)
