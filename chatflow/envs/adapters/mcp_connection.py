"""A session on an MCP server, through the `mcp` package."""

import asyncio
import json
import os
import shlex
import tempfile
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
from mcp import ClientSession, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from pydantic import BaseModel

from chatflow.envs.calls import EpisodeFailed
from chatflow.envs.content import Content
from chatflow.envs.given_content import server_content
from chatflow.envs.tools import ToolFailed

# Both major releases are needed: OpenEnv's package requires mcp 1, and vLLM requires mcp 2.
if TYPE_CHECKING or version("mcp").startswith("1."):
    import httpx
    from mcp import McpError

    _SESSION_ERRORS: tuple[type[Exception], ...] = ()
else:
    import httpx2 as httpx
    from mcp import MCPError as McpError
    from mcp import SessionNotFoundError

    _SESSION_ERRORS = (SessionNotFoundError,)

T = TypeVar("T")
_SHOWN_BYTES = 1000  # of what a process that has failed last wrote to its standard error
_CLOSE_SECONDS = 5.0  # over HTTP
_SESSION_LOST = (types.CONNECTION_CLOSED, 32600)  # the second is what mcp 1 gives for a session that is unknown


class Connection:
    """A process or an HTTP session, which lasts until the last of its `users` has closed it.

    One task holds it from start to end, since the package's contexts must be left by the task that entered them.
    """

    def __init__(
        self, server: str | Sequence[str], env: Mapping[str, str], cwd: str | None, headers: Mapping[str, str]
    ) -> None:
        self._server, self._env, self._cwd, self._headers = server, env, cwd, headers
        self.name = f"the MCP server {server if isinstance(server, str) else shlex.join(server)}"
        self.users = 0
        self._ready: asyncio.Future[tuple[ClientSession, list[dict[str, Any]]]] = asyncio.Future()
        self._lifetime = anyio.CancelScope()
        self._cause = "it closed the connection"
        self._holder = asyncio.create_task(self._hold())

    @property
    def has_ended(self) -> bool:
        return self._holder.done() or self._lifetime.cancel_called

    async def tools(self) -> list[dict[str, Any]]:
        return (await self._started())[1]

    async def call(self, name: str, arguments: dict[str, Any]) -> Content:
        session, _ = await self._started()
        try:
            result = _as_sent(await self._while_held(session.call_tool(name, arguments)))
        except (McpError, anyio.ClosedResourceError, anyio.BrokenResourceError) as error:
            if isinstance(error, McpError) and not _is_session_lost(error):
                raise ToolFailed(error.error.message) from None
            self._lifetime.cancel()
            await asyncio.wait([self._holder])
            raise self._failure() from None
        content = server_content(result["content"])
        if not result["content"] and result["structuredContent"] is not None:
            content = json.dumps(result["structuredContent"], ensure_ascii=False)
        if result["isError"]:
            raise ToolFailed(content)
        return content

    async def close(self) -> None:
        self.users -= 1
        if not self.users:
            self._lifetime.cancel()
            await asyncio.wait([self._holder], timeout=_CLOSE_SECONDS if isinstance(self._server, str) else None)
            self._holder.cancel()

    async def _started(self) -> tuple[ClientSession, list[dict[str, Any]]]:
        either: list[asyncio.Future[Any]] = [self._ready, self._holder]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._holder.done():
            raise self._failure()
        return self._ready.result()

    async def _while_held(self, request: Coroutine[Any, Any, T]) -> T:
        """Awaits a request, or fails when the holding task ends: if the transport fails, no answer ever comes."""
        answer = asyncio.create_task(request)
        try:
            await asyncio.wait([answer, self._holder], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise self._failure()
            return answer.result()
        finally:
            answer.cancel()

    def _failure(self) -> EpisodeFailed:
        return EpisodeFailed(f"{self.name}: {self._cause}")

    async def _hold(self) -> None:
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            try:
                async with AsyncExitStack() as stack:
                    streams = await self._open_transport(stack, errors)
                    session = await stack.enter_async_context(ClientSession(streams[0], streams[1]))
                    with self._lifetime:  # the transport is left uncancelled, so that it ends its process or session
                        await session.initialize()
                        self._ready.set_result((session, await _list_tools(session)))
                        await anyio.sleep_forever()
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                self._cause = f"{type(error).__name__}: {error}".splitlines()[0]
            size = os.fstat(errors.fileno()).st_size
            if said := os.pread(errors.fileno(), _SHOWN_BYTES, max(size - _SHOWN_BYTES, 0)).strip():
                self._cause += f". Its standard error ends:\n{said.decode(errors='replace')}"

    async def _open_transport(self, stack: AsyncExitStack, errors: Any) -> Any:
        if isinstance(self._server, str):
            # It has no timeout, since `episodes.max_seconds` limits every request.
            client = httpx.AsyncClient(
                headers=self._headers, timeout=None, follow_redirects=True, verify=_ssl_context()
            )
            await stack.enter_async_context(client)
            return await stack.enter_async_context(streamable_http_client(self._server, http_client=client))
        command, *arguments = self._server
        process = StdioServerParameters(
            command=command, args=arguments, env=dict(self._env), cwd=self._cwd, encoding_error_handler="replace"
        )
        return await stack.enter_async_context(stdio_client(process, errors))


_ssl_context = cache(httpx.create_ssl_context)  # reading the certificates for each episode would block the event loop


def _as_sent(message: BaseModel) -> dict[str, Any]:
    """A message with the protocol's own keys. The names of its attributes differ between the package's releases."""
    return message.model_dump(mode="json", by_alias=True)


def _is_session_lost(error: McpError) -> bool:
    return error.error.code in _SESSION_LOST or isinstance(error, _SESSION_ERRORS)


async def _list_tools(session: ClientSession) -> list[dict[str, Any]]:
    pages = [_as_sent(await session.list_tools())]
    while cursor := pages[-1]["nextCursor"]:
        pages.append(_as_sent(await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))))
    tools = [tool for page in pages for tool in page["tools"]]
    return [{key: tool[key] for key in ("name", "description", "inputSchema")} for tool in tools]
