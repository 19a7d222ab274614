"""`MCP`, the tools of a Model Context Protocol server."""

import asyncio
import importlib.util
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from chatflow.envs.calls import EnvCalls, current_calls
from chatflow.envs.content import Content
from chatflow.envs.env import Env
from chatflow.envs.tools import Tool, ToolServer
from chatflow.records.errors import Refused, suggest

if TYPE_CHECKING:
    from chatflow.envs.adapters.mcp_connection import Connection


class MCP(ToolServer):
    """An MCP server's tools: an entry of `Env.tools`, or by itself an `env` that gives no reward.

        class Task(cf.Env):
            tools = [cf.MCP(["python", "server.py"]), cf.MCP("http://localhost:8000/mcp")]

    A list is a command that serves over stdio, with the further variables `env`, in the folder `cwd`. Text is the
    address of a server over streamable HTTP, which is sent `headers`. Each episode has a process or a session of its
    own, unless it is `shared`. `only` names the tools that the model is offered.
    """

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        only: Sequence[str] | None = None,
        shared: bool = False,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        is_url = isinstance(server, str) and re.match(r"https?://[^/]", server)
        is_command = isinstance(server, list | tuple) and all(isinstance(each, str | os.PathLike) for each in server)
        if not (is_url or (is_command and server)):
            raise Refused(
                'cf.MCP takes an address such as "http://localhost:8000/mcp", or a command as a list such as '
                f'["python", "server.py"], not {server!r:.80}'
            )
        if (env or cwd) if is_url else headers:
            raise Refused("cf.MCP: env and cwd are for a command, and headers are for an address")
        if importlib.util.find_spec("mcp") is None:
            raise Refused("cf.MCP needs: pip install 'mcp<3'") from ModuleNotFoundError(name="mcp")
        self.server = server if isinstance(server, str) else [os.fspath(each) for each in server]
        self.only, self.shared = [only] if isinstance(only, str) else None if only is None else list(only), shared
        self.env, self.cwd, self.headers = dict(env or {}), os.fspath(cwd) if cwd else None, dict(headers or {})

    def __call__(self) -> Env:
        env = Env()
        env.tools = [self]
        return env

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MCP) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(repr(self.server))

    async def call(self, name: str, /, **arguments: Any) -> Content:
        """Calls any of the server's tools in the running episode's session, to set that up or to score it.

        The result is text. One with an image is a list of parts, which `start`, `step` or a tool may return.
        """
        if (calls := current_calls.get(None)) is None:
            raise Refused("cf.MCP.call belongs in an environment's async start, step, close or tool")
        return await self._connection(calls).call(name, arguments)

    async def open(self, calls: EnvCalls) -> list[Tool]:
        # Starts are limited: if all processes started at once, each episode would be charged the time of all.
        at_once = calls.host.config.episodes.concurrency if isinstance(self.server, str) else os.cpu_count() or 1
        async with calls.host.servers.setdefault(("mcp starts", at_once), asyncio.Semaphore(at_once)):
            connection = self._connection(calls)
            schemas = {each["name"]: each for each in await calls.timed(connection.tools, connection.name)}
        for name in self.only or ():
            if name not in schemas:
                raise Refused(f'cf.MCP: {connection.name} has no tool "{name}"; {suggest(name, schemas)}')
        return [Tool(schemas[name], partial(self.call, name)) for name in (schemas if self.only is None else self.only)]

    def _connection(self, calls: EnvCalls) -> "Connection":
        from chatflow.envs.adapters.mcp_connection import Connection  # the driver need not import the mcp package

        key = "mcp", repr((self.server, self.env, self.cwd, self.headers, self.shared))
        if (own := calls.resources.get(key)) is None:
            own = calls.host.servers.get(key) if self.shared else None
            if own is None or own.has_ended:
                own = Connection(self.server, self.env, self.cwd, self.headers)
            if self.shared:
                calls.host.servers[key] = own
            own.users += 1
            calls.resources[key] = own
        assert isinstance(own, Connection)
        return own
