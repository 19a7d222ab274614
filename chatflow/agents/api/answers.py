"""The answers of one episode, kept so that a client's retry does not sample a turn twice."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from chatflow.agents.api.exchange import Exchange
from chatflow.agents.api.images import read_images
from chatflow.agents.chat import ChatReply, ChatSession


class Sampled(NamedTuple):
    """The sampled replies to a request, and the body of the HTTP response that holds them."""

    replies: list[ChatReply]
    body: bytes
    content_type: str


@dataclass(eq=False)
class Answer:
    """The answer to one request and its retries. Sampling goes on if the client leaves, since it may come back."""

    task: asyncio.Task[Sampled]
    retries: int
    """The retry count of the latest request for it."""
    waiting: int = 0
    """How many connections wait for it."""
    sent: bool = False


class Answers:
    """Answers by the digest of their request. Equal requests that are not retries each have their own."""

    def __init__(self, session: ChatSession) -> None:
        self._session = session
        self._by_digest: defaultdict[bytes, list[Answer]] = defaultdict(list)

    def begin(self, digest: bytes, retries: int, exchange: Exchange) -> Answer:
        answer = Answer(asyncio.create_task(self._sample(exchange)), retries)
        answer.task.add_done_callback(lambda _: self._forget_if_failed(digest, answer))
        self._by_digest[digest].append(answer)
        return answer

    def retried(self, digest: bytes, retries: int) -> Answer | None:
        """The answer that a retry asks for, if its first attempt arrived.

        Nothing says which of several equal requests is retried. So each retry takes an answer whose client has left
        if there is one, and otherwise the latest of those that were retried least.
        """
        if not retries or digest not in self._by_digest:
            return None
        answers = reversed(self._by_digest[digest])
        answer = min(answers, key=lambda each: (each.sent or each.waiting > 0, each.retries))
        answer.retries = retries
        return answer

    def cancel(self) -> None:
        for answers in self._by_digest.values():
            for answer in answers:
                answer.task.cancel()

    def _forget_if_failed(self, digest: bytes, answer: Answer) -> None:
        """Drops a failed answer: a retry should not get it, and its traceback keeps the request in memory."""
        if answer.task.cancelled() or answer.task.exception():
            self._by_digest[digest].remove(answer)
            if not self._by_digest[digest]:
                del self._by_digest[digest]

    async def _sample(self, exchange: Exchange) -> Sampled:
        await read_images(exchange.request, self._session)
        if exchange.choices == 1:
            replies = [await self._session.complete(exchange.request)]
        else:
            self._session.require_turns(exchange.choices)
            turns = [asyncio.create_task(self._session.complete(exchange.request)) for _ in range(exchange.choices)]
            try:
                replies = await asyncio.gather(*turns)
            finally:
                for turn in turns:
                    turn.cancel()
        return Sampled(replies, exchange.body(replies), "text/event-stream" if exchange.events else "application/json")
