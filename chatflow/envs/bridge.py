"""Carries turns between the thread that samples and the event loop on which episodes play."""

import asyncio
import time
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

from chatflow.envs.episode import Episode, Outcome
from chatflow.user_code import EventLoop

_BURST_SECONDS = 0.002  # replies come in bursts, and each one that is split costs another forward pass
_ANSWER_SECONDS = 1.0  # a loop that takes longer is blocked

News = tuple[list[int], int] | Outcome
"""The tokens that a row is to read and the most that it may then draw, or how its episode ended."""


class SampledRow(Protocol):
    """What the bridge reads of a row that is being sampled."""

    tokens: list[int]
    logprobs: list[float]
    remaining_tokens: int

    @property
    def stop_ids(self) -> tuple[int, ...]: ...


R = TypeVar("R", bound=SampledRow)


class EnvBridge(Generic[R]):
    """Episodes go on while nothing samples, as far as the model's next turn."""

    def __init__(self, context: int | None) -> None:
        self._context = context
        self._unstarted: dict[R, Episode] = {}
        self._playing: dict[R, Future[Outcome]] = {}
        self._turns: dict[R, tuple[int, Future[list[int]]]] = {}  # the tokens drawn before it, and its result
        self._mail: SimpleQueue[tuple[R, News | None, Future[Any]]] = SimpleQueue()
        self._loop: EventLoop | None = None
        self._ping: Future[None] | None = None
        self._pinged = 0.0

    def add(self, row: R, episode: Episode) -> None:
        self._unstarted[row] = episode

    def has_news(self) -> bool:
        return not self._mail.empty()

    def take_news(self, seconds: float) -> list[tuple[R, News]]:
        """All that has come, or else the first that comes within `seconds`."""
        for row, episode in self._unstarted.items():
            self._start(row, episode)
        self._unstarted = {}
        news: list[tuple[R, News]] = []
        while True:
            try:
                row, turn, future = self._mail.get(timeout=_BURST_SECONDS if news else seconds)
            except Empty:
                return news
            if turn:
                self._turns[row] = len(row.logprobs), future
            news.append((row, turn or self._playing.pop(row).result()))

    def hand_over(self) -> None:
        """Gives each turn that has ended to its episode."""
        for row in [row for row in self._turns if not row.remaining_tokens]:
            before, future = self._turns.pop(row)
            future.set_result(row.tokens[before - len(row.logprobs) :])

    def responds(self) -> bool:
        """False while async code blocks the loop, where no time limit can end it: that is a hung worker."""
        if self._ping and not self._ping.done():
            return time.monotonic() - self._pinged < _ANSWER_SECONDS
        self._pinged = time.monotonic()
        self._ping = self._loop.submit(lambda: asyncio.sleep(0)) if self._loop and self._playing else None
        return True

    def close(self) -> None:
        for future in self._playing.values():
            future.cancel()

    def _start(self, row: R, episode: Episode) -> None:
        async def sample(tokens: list[int], room: int) -> list[int]:
            drawn: Future[list[int]] = Future()
            self._mail.put((row, (tokens, room), drawn))
            return await asyncio.wrap_future(drawn)

        self._loop = episode.setting.loop
        self._playing[row] = self._loop.submit(lambda: episode.play(sample, self._context, row.stop_ids))
        self._playing[row].add_done_callback(lambda future: self._mail.put((row, None, future)))
