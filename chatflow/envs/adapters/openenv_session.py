"""One episode's session on an OpenEnv server: its WebSocket, and the wait for a free one on a server that is full."""

import asyncio
import json
import time
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import aiohttp

from chatflow.envs.calls import EnvCalls, EpisodeFailed

T = TypeVar("T")
_POLL_SECONDS = 0.05
_CLOSE_SECONDS = 5.0
_MAX_MESSAGE_BYTES = 100 << 20
_Message = dict[str, Any]


@dataclass
class _Server:
    """The state of one server, which all of a replica's sessions on it share."""

    holders: set["Session"] = field(default_factory=set)
    is_full: bool = False
    queue: asyncio.Lock = field(default_factory=asyncio.Lock)  # while it is full, only the first one polls
    last_used: float = 0.0  # on the monotonic clock
    action_schema: _Message | None = None


class _Socket:
    """A WebSocket that is read all the time, since pings are answered only then, and a model's turn may be long."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket
        self._replies: asyncio.Queue[str | bytes | None] = asyncio.Queue()
        self._reader = asyncio.create_task(self._read())

    async def ask(self, message: _Message) -> _Message:
        with suppress(ConnectionError):  # a server that turns a client away says why before it closes
            await self._socket.send_json(message)
        if (text := await self._replies.get()) is None:
            self._replies.put_nowait(None)
            raise ConnectionError(f"it closed the connection (code {self._socket.close_code})")
        reply = json.loads(text)
        if not (isinstance(reply, dict) and isinstance(reply.get("data"), dict)):
            raise ValueError(f"it answered {text!r:.200}, which is no message of OpenEnv's")
        return reply

    async def close(self) -> None:
        """Asks the server to free the session, and waits until it has done so and closed its end."""
        try:
            with suppress(ConnectionError):
                await self._socket.send_json({"type": "close"})
            await asyncio.wait([self._reader], timeout=_CLOSE_SECONDS)
        finally:
            self._reader.cancel()

    async def _read(self) -> None:
        try:
            with suppress(ConnectionError):
                async for message in self._socket:
                    if message.type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
                        self._replies.put_nowait(message.data)
        finally:
            self._replies.put_nowait(None)


class Session:
    """An environment on the server, for as long as one episode lasts.

    An episode that is paused for an evaluation may hold the session that the evaluation needs. It then gives it up, and
    later takes a new one to the same state, by sending its messages again.
    """

    def __init__(self, url: str, headers: Mapping[str, str], max_wait: float, calls: EnvCalls) -> None:
        self._url, self._max_wait, self._calls = url, max_wait, calls
        self._server: _Server = calls.host.servers.setdefault(("openenv", url), _Server())
        self._http = aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(total=None))
        self._socket: _Socket | None = None
        self._history: list[tuple[_Message, _Message]] = []
        self._is_asking = False

    async def action_schema(self) -> _Message:
        async def fetch() -> _Message:
            async with self._http.get(f"{self._url}/schema", raise_for_status=True) as response:
                return dict((await response.json(content_type=None))["action"])

        if self._server.action_schema is None:
            self._server.action_schema = await self._calls.timed(lambda: self._translating_errors(fetch()), self._name)
        return self._server.action_schema

    async def ask(self, kind: str, data: _Message) -> _Message:
        """The server's reply to one message. The wait for a session does not count as the episode's time."""
        message = {"type": kind, "data": data}
        self._is_asking = True
        try:
            socket = self._socket or await self._acquire()
            reply: _Message = await self._calls.timed(lambda: self._translating_errors(socket.ask(message)), self._name)
        finally:
            self._is_asking = False
        self._history.append((message, reply))
        return reply

    async def close(self) -> None:
        try:
            await self._disconnect()
        finally:
            if not (self._server.holders or self._server.queue.locked()):
                self._server.is_full = False
            await self._http.close()

    def failure(self, problem: str) -> EpisodeFailed:
        return EpisodeFailed(f"{self._name}: {problem}")

    @property
    def _name(self) -> str:
        return f"the OpenEnv server at {self._url}"

    async def _acquire(self) -> _Socket:
        """Waits for a session on the server. If the episode has given one up, it sends its messages again."""
        server, since = self._server, time.monotonic()
        while self._socket is None:
            if self._calls.is_paused:
                await asyncio.sleep(5 * _POLL_SECONDS)
                since = time.monotonic()
            elif not server.is_full:
                await self._try_to_connect()
            else:
                async with server.queue:
                    while self._socket is None and not self._calls.is_paused:
                        await self._try_to_connect()
                        if self._socket is None:
                            await self._wait_for_free_session(since)
        socket = self._socket
        for message, earlier in self._history:
            if _outcome(await self._untimed(socket.ask(message))) != _outcome(earlier):
                raise self.failure(
                    "the episode gave up its session to an evaluation, and the server answered otherwise when it was "
                    "played again from its seed. Allow more sessions there (max_concurrent_envs) than episodes.max_live"
                )
        return socket

    async def _wait_for_free_session(self, since: float) -> None:
        """Waits a moment. If no session of this replica's is going to end by itself, it frees a paused one."""
        server = self._server
        paused = [each for each in server.holders if each._calls.is_paused]
        if len(paused) < len(server.holders):
            server.last_used = time.monotonic()
        elif idle := [each for each in paused if not each._is_asking]:
            await min(idle, key=lambda each: len(each._history))._disconnect()
        elif time.monotonic() - max(since, server.last_used) > self._max_wait:
            raise self.failure(
                f"it has had no free session for {self._max_wait:g} s (max_wait), since other clients hold them all. "
                "End those, or allow more sessions there (max_concurrent_envs)"
            )
        await asyncio.sleep(_POLL_SECONDS)

    async def _try_to_connect(self) -> None:
        """Connects, and keeps the socket unless the server is full. A request for the state finds that out."""
        connection = await self._untimed(self._http.ws_connect(f"{self._url}/ws", max_msg_size=_MAX_MESSAGE_BYTES))
        self._socket = _Socket(connection)
        reply = await self._untimed(self._socket.ask({"type": "state"}))
        code = reply["data"].get("code") if reply.get("type") == "error" else None
        if code == "CAPACITY_REACHED":
            self._server.is_full = True
            await self._disconnect()
            await connection.close()
        elif code in ("FACTORY_ERROR", "SESSION_ERROR"):
            raise self.failure(f"{reply['data'].get('message')} ({code})")
        else:
            self._server.holders.add(self)
            self._server.last_used = time.monotonic()

    async def _disconnect(self) -> None:
        socket, self._socket = self._socket, None
        try:
            if socket:
                await socket.close()
        finally:
            if self._socket is None:
                self._server.holders.discard(self)

    async def _untimed(self, request: Awaitable[T]) -> T:
        """Awaits a request that does not count as the episode's time, but has a limit of the same length."""
        limit = self._calls.host.config.episodes.max_seconds
        with suppress(TimeoutError):
            async with asyncio.timeout(limit):
                return await self._translating_errors(request)
        raise self.failure(f"it did not answer within {limit:g} s (episodes.max_seconds)")

    async def _translating_errors(self, request: Awaitable[T]) -> T:
        """Awaits a request, and raises `EpisodeFailed` for an error of the connection or a malformed reply."""
        try:
            return await request
        except aiohttp.ClientResponseError as error:
            raise self.failure(f"{error.request_info.url.path} answered {error.status} {error.message}") from None
        except (aiohttp.ClientError, OSError, ValueError, KeyError, TypeError) as error:
            raise self.failure(f"{type(error).__name__}: {error}") from None


def _outcome(reply: _Message) -> Any:
    """What must be the same when a message is sent again. Metadata often holds an id or a time."""
    observation = reply["data"].get("observation")
    shown = observation | {"metadata": None} if isinstance(observation, dict) else observation
    return reply.get("type"), shown, reply["data"].get("reward"), reply["data"].get("done")
