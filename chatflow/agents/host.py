"""What all of a replica's agents share: the endpoint, and the event loops on which it and they run."""

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.request import getproxies

from chatflow.agents.chat import ChatSession, Endpoint, proxy_exemption
from chatflow.config.schema import Config
from chatflow.envs.image_reader import ImageReader
from chatflow.tokenization.tokenizer import Tokenizer
from chatflow.user_code import AbandonedThreads, EventLoop

if TYPE_CHECKING:
    from chatflow.agents.api.server import EndpointServer

T = TypeVar("T")
_ENDING_SECONDS = 10.0  # for a cancelled agent to clean up
_COMMAND_ADVICE = "Run an agent that may not end as a cf.Command, whose process can be stopped."


class AgentHost:
    """The host of one replica's agents. Its endpoint starts with the first episode, and ends with this object.

    The endpoint has an event loop of its own, so it answers also while an agent blocks theirs, as an `async def` that
    calls a synchronous client does.
    """

    code_owner = "an agent's"
    blocking_advice = _COMMAND_ADVICE

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.loop, self._serving = EventLoop("chatflow-agents"), EventLoop("chatflow-endpoint")
        self.images = ImageReader(tokenizer, config.data.max_image_pixels)
        self.abandoned = AbandonedThreads("The agent", _COMMAND_ADVICE, config.faults.max_abandoned_threads)
        self._running: set[asyncio.Task[Any]] = set()
        self._cancelled: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()

    def start_agent(self, agent: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Runs an agent as a task, which `close` waits for."""
        self._running.add(task := asyncio.create_task(agent))
        task.add_done_callback(self._running.discard)
        return task

    async def end_agents(self, agents: Collection[asyncio.Task[Any]]) -> None:
        """Cancels each agent once, and waits for a while. One that ignores that is left behind, without its key."""
        for task in agents:
            if task not in self._cancelled:
                self._cancelled.add(task)
                task.cancel()
        if agents:
            await asyncio.wait(agents, timeout=_ENDING_SECONDS)

    def close(self) -> None:
        """Cancels the agents that are left at the run's end, waits for them to clean up, and stops the endpoint."""
        with suppress(TimeoutError):
            if self._running:
                self.loop.submit(lambda: self.end_agents(self._running)).result(2 * _ENDING_SECONDS)
            if "_server" in vars(self):
                self._serving.submit(vars(self).pop("_server").stop).result(_ENDING_SECONDS)
                self._stop_when_freed.detach()

    @asynccontextmanager
    async def serving(self, session: ChatSession) -> AsyncIterator[Endpoint]:
        """Inside, the endpoint answers the session's key. Afterwards it no longer touches the session."""
        server = self._server
        endpoint = await self._on_endpoint_loop(lambda: server.open(session))
        try:
            yield endpoint
        finally:
            await asyncio.shield(self._on_endpoint_loop(lambda: server.end(endpoint)))

    def _on_endpoint_loop(self, function: Callable[[], T]) -> asyncio.Future[T]:
        async def call() -> T:
            return function()

        return asyncio.wrap_future(self._serving.submit(call))

    @cached_property
    def _server(self) -> "EndpointServer":
        from chatflow.agents.api.server import EndpointServer  # with aiohttp, which other runs need not load

        server = EndpointServer()
        self._serving.submit(server.start).result()
        self._stop_when_freed = weakref.finalize(self, _stop, self._serving, server)
        self._stop_when_freed.atexit = False
        if getproxies().keys() - {"no"}:  # a client would send its requests for the loopback there too
            os.environ.update(proxy_exemption(os.environ))
        return server


def _stop(loop: EventLoop, server: "EndpointServer") -> None:
    """Stops the server of a host that has been freed. A loop ends with its object, so that is held until then."""
    kept = [loop]
    loop.submit(server.stop).add_done_callback(lambda _: kept.clear())
