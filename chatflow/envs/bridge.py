"""Passes turns between the thread that samples and the event loop on which episodes run."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar

from chatflow.config.schema import Config
from chatflow.envs.branches import BranchTurn
from chatflow.envs.episode import EpisodeResult, SampledTurn, TurnRequest
from chatflow.records.errors import RunFailed
from chatflow.user_code import EventLoop

_BURST_SECONDS = 0.002  # the wait for further events: they come in bursts, and splitting one costs a forward pass
_ANSWER_SECONDS = 1.0  # an event loop that takes longer to answer a ping counts as blocked


EpisodeEvent = TurnRequest | BranchTurn | EpisodeResult
"""A request for the model's next turn, or the result of an episode that has ended."""
Sample = Callable[[TurnRequest | BranchTurn], Awaitable[SampledTurn]]
"""Has the model sample a turn. An episode that may fork asks with a `BranchTurn`."""


class EpisodeHost(Protocol):
    """The objects that a replica's environments share, or that its agents share."""

    config: Config
    loop: EventLoop
    code_owner: str
    """Whose code runs on the loop, such as "an agent's". The error for a blocked loop has this and the advice."""
    blocking_advice: str


class PlayedEpisode(Protocol):
    """An episode with an environment or with an agent."""

    @property
    def host(self) -> EpisodeHost: ...

    async def play(self, sample: Sample, context: int | None, max_new_tokens: int) -> EpisodeResult:
        """Runs the episode. `context` is the model's context length, and `max_new_tokens` the limit of one turn."""


class SampledRow(Protocol):
    """The part of a `Rollout` that the bridge reads."""

    tokens: list[int]
    turn_length: int
    remaining_tokens: int
    stopped: bool

    @property
    def max_new_tokens(self) -> int: ...


R = TypeVar("R", bound=SampledRow)
T = TypeVar("T")


class EpisodeBridge(Generic[R]):
    """The link between a replica's rollouts and their episodes. Only the sampling thread calls its methods.

    Episodes run on an event loop in another thread, and send events: a request for a turn, or their result. They
    go on while nothing samples, until they need the model's next turn.
    """

    def __init__(self, context: int | None, max_live: int | None, branch: Callable[[R, int], R]) -> None:
        """At most `max_live` episodes run at once. `branch` gives an episode's rollout of some number."""
        self._context, self._max_live, self._branch = context, max_live, branch
        self._unstarted: dict[R, PlayedEpisode] = {}
        self._playing: dict[R, Future[EpisodeResult]] = {}
        # The future for each turn in progress, by its episode's row and, if that may fork, its rollout's number.
        self._turns: dict[tuple[R, int | None], Future[SampledTurn]] = {}
        # A request with the future for its tokens, or None with the future of an episode that has ended.
        self._events = _EventQueue[tuple[R, TurnRequest | BranchTurn | None, Future[Any]]]()
        self._watches: dict[EpisodeHost, _LoopWatch] = {}

    def add(self, row: R, episode: PlayedEpisode) -> None:
        self._unstarted[row] = episode

    def has_events(self) -> bool:
        return self._events.has_items()

    def take_events(self, seconds: float) -> list[tuple[R, EpisodeEvent]]:
        """Starts new episodes, and returns all pending events. If there are none, it waits up to `seconds`."""
        events: list[tuple[R, EpisodeEvent]] = []
        while True:
            while self._unstarted and len(self._playing) != self._max_live:
                self._start(row := next(iter(self._unstarted)), self._unstarted.pop(row))
            if (event := self._events.get(_BURST_SECONDS if events else seconds)) is None:
                return events
            row, turn, future = event
            if turn is None:
                self._turns = {key: waiting for key, waiting in self._turns.items() if key[0] is not row}
            elif future.set_running_or_notify_cancel():  # the turn is sampled even if nothing waits for it any more
                self._turns[row, turn.rollout if isinstance(turn, BranchTurn) else None] = future
            events.append((row, turn or self._playing.pop(row).result()))

    def return_finished_turns(self) -> None:
        """Sends the tokens of each turn that has ended to its episode."""
        for first, number in list(self._turns):
            row = first if number is None else self._branch(first, number)
            if not row.remaining_tokens:
                turn = SampledTurn(row.tokens[len(row.tokens) - row.turn_length :], row.stopped)
                self._turns.pop((first, number)).set_result(turn)

    def is_responsive(self) -> bool:
        """False while a user's code blocks an event loop. No timeout can end that, so the worker is hung.

        Raises `RunFailed` once one call has blocked a loop for `faults.hang_seconds` beyond `episodes.max_seconds`.
        """
        answers = [watch.is_responsive(bool(self._playing)) for watch in self._watches.values()]
        return all(answers)

    def close(self) -> None:
        for future in self._playing.values():
            future.cancel()

    def _start(self, row: R, episode: PlayedEpisode) -> None:
        async def sample(request: TurnRequest | BranchTurn) -> SampledTurn:
            sampled: Future[SampledTurn] = Future()
            self._events.put((row, request, sampled))
            return await asyncio.wrap_future(sampled)

        host = episode.host
        self._watches.setdefault(host, _LoopWatch(host))
        self._playing[row] = host.loop.submit(lambda: episode.play(sample, self._context, row.max_new_tokens))
        self._playing[row].add_done_callback(lambda future: self._events.put((row, None, future)))


class _EventQueue(Generic[T]):
    """A FIFO queue with many producer threads and one consumer.

    The standard library's queues can hang here. Before Python 3.13, `SimpleQueue.get` blocks for ever if its thread is
    preempted until after the timeout. Ctrl-C in `Queue.get` can leave its mutex locked, and then no episode can end.
    """

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._wake_up = threading.Lock()  # used as a binary semaphore: `put` releases it, and `get` waits for that

    def has_items(self) -> bool:
        return bool(self._items)

    def put(self, item: T) -> None:
        self._items.append(item)
        with suppress(RuntimeError):  # it is released already
            self._wake_up.release()

    def get(self, seconds: float) -> T | None:
        """The oldest item, or None if none comes within `seconds`."""
        deadline = time.monotonic() + seconds
        while not self._items:
            if not self._wake_up.acquire(timeout=max(0.0, deadline - time.monotonic())):
                return None
        return self._items.popleft()


class _LoopWatch:
    """A watchdog that pings the event loop of some episodes, to find code that blocks it."""

    def __init__(self, host: EpisodeHost) -> None:
        self._host = host
        self._ping: Future[None] | None = None
        self._pinged = 0.0
        self._blocking: tuple[asyncio.Task[Any] | None, float] = None, 0.0  # what keeps the ping waiting, since when

    def is_responsive(self, in_use: bool) -> bool:
        if self._ping and not self._ping.done():
            self._fail_if_blocked_too_long()
            return time.monotonic() - self._pinged < _ANSWER_SECONDS
        self._pinged, self._blocking = time.monotonic(), (None, 0.0)
        self._ping = self._host.loop.submit(lambda: asyncio.sleep(0)) if in_use else None
        return True

    def _fail_if_blocked_too_long(self) -> None:
        host, (known, since) = self._host, self._blocking
        task, limit = host.loop.running_task(), host.config.episodes.max_seconds + host.config.faults.hang_seconds
        if task is None or task is not known:
            self._blocking = task, time.monotonic()
        elif time.monotonic() - since > limit:
            raise RunFailed(
                f"{host.code_owner} async code has run for {limit:g} s (episodes.max_seconds plus faults.hang_seconds) "
                f"without an await, which holds up every episode and which no timeout can end. It is in:\n"
                f"{host.loop.stack()}\n{host.blocking_advice}"
            )
