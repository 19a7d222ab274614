"""Passes turns between the thread that samples and the event loop on which episodes run."""

import asyncio
import time
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from chatflow.envs.context import SUBPROCESS_ADVICE, EpisodeContext
from chatflow.envs.episode import Episode, EpisodeResult, SampledTurn
from chatflow.records.errors import RunFailed

_BURST_SECONDS = 0.002  # the wait for further events: they come in bursts, and splitting one costs a forward pass
_ANSWER_SECONDS = 1.0  # an event loop that takes longer to answer a ping counts as blocked


class TurnRequest(NamedTuple):
    """An episode's request for a turn: the model reads `tokens`, and then samples at most `max_tokens`."""

    tokens: list[int]
    max_tokens: int


EpisodeEvent = TurnRequest | EpisodeResult
"""A request for the model's next turn, or the result of an episode that has ended."""


class SampledRow(Protocol):
    """The part of a `Rollout` that the bridge reads."""

    tokens: list[int]
    logprobs: list[float]
    remaining_tokens: int
    stopped: bool

    @property
    def max_new_tokens(self) -> int: ...


R = TypeVar("R", bound=SampledRow)


class EnvBridge(Generic[R]):
    """The link between a replica's rollouts and their episodes. Only the sampling thread calls its methods.

    Episodes run on an event loop in another thread, and send events: a request for a turn, or their result. They
    go on while nothing samples, until they need the model's next turn.
    """

    def __init__(self, context: int | None) -> None:
        self._context = context
        self._unstarted: dict[R, Episode] = {}
        self._playing: dict[R, Future[EpisodeResult]] = {}
        # For each turn in progress: how many tokens the row had sampled before it, and the future for its own.
        self._turns: dict[R, tuple[int, Future[SampledTurn]]] = {}
        # A request with the future for its tokens, or None with the future of an episode that has ended.
        self._events: SimpleQueue[tuple[R, TurnRequest | None, Future[Any]]] = SimpleQueue()
        self._shared: EpisodeContext | None = None
        self._ping: Future[None] | None = None
        self._pinged = 0.0
        self._blocking: tuple[asyncio.Task[Any] | None, float] = (
            None,
            0.0,
        )  # what keeps the ping waiting, and since when

    def add(self, row: R, episode: Episode) -> None:
        self._unstarted[row] = episode

    def has_events(self) -> bool:
        return not self._events.empty()

    def take_events(self, seconds: float) -> list[tuple[R, EpisodeEvent]]:
        """Starts new episodes, and returns all pending events. If there are none, it waits up to `seconds`."""
        for row, episode in self._unstarted.items():
            self._start(row, episode)
        self._unstarted = {}
        events: list[tuple[R, EpisodeEvent]] = []
        while True:
            try:
                row, turn, future = self._events.get(timeout=_BURST_SECONDS if events else seconds)
            except Empty:
                return events
            if turn:
                self._turns[row] = len(row.logprobs), future
            events.append((row, turn or self._playing.pop(row).result()))

    def return_finished_turns(self) -> None:
        """Sends the tokens of each turn that has ended to its episode."""
        for row in [row for row in self._turns if not row.remaining_tokens]:
            before, future = self._turns.pop(row)
            future.set_result(SampledTurn(row.tokens[before - len(row.logprobs) :], row.stopped))

    def is_responsive(self) -> bool:
        """False while an environment blocks the event loop. No timeout can end that, so the worker is hung.

        Raises `RunFailed` once one call has blocked the loop for `faults.hang_seconds` beyond `episodes.max_seconds`.
        """
        if self._shared and self._ping and not self._ping.done():
            self._require_movement(self._shared)
            return time.monotonic() - self._pinged < _ANSWER_SECONDS
        self._pinged, self._blocking = time.monotonic(), (None, 0.0)
        self._ping = self._shared.loop.submit(lambda: asyncio.sleep(0)) if self._shared and self._playing else None
        return True

    def _require_movement(self, shared: EpisodeContext) -> None:
        task, (known, since) = shared.loop.running_task(), self._blocking
        limit = shared.config.episodes.max_seconds + shared.config.faults.hang_seconds
        if task is None or task is not known:
            self._blocking = task, time.monotonic()
        elif time.monotonic() - since > limit:
            raise RunFailed(
                f"an environment's async code has run for {limit:g} s (episodes.max_seconds plus faults.hang_seconds) "
                f"without an await, which holds up every episode and which no timeout can end. It is in:\n"
                f"{shared.loop.stack()}\nDeclare that method or tool without async, so that it gets a thread. "
                f"{SUBPROCESS_ADVICE}"
            )

    def close(self) -> None:
        for future in self._playing.values():
            future.cancel()

    def _start(self, row: R, episode: Episode) -> None:
        async def sample(tokens: list[int], max_tokens: int) -> SampledTurn:
            sampled: Future[SampledTurn] = Future()
            self._events.put((row, TurnRequest(tokens, max_tokens), sampled))
            return await asyncio.wrap_future(sampled)

        self._shared = episode.shared
        self._playing[row] = episode.shared.loop.submit(lambda: episode.play(sample, self._context, row.max_new_tokens))
        self._playing[row].add_done_callback(lambda future: self._events.put((row, None, future)))
