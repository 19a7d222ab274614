"""An MCP server with a counter for each session. As a script, it serves over stdio."""

import asyncio
import os
import sys
from collections import Counter
from importlib.metadata import version

if version("mcp").startswith("1."):
    from mcp.server.fastmcp import Context, FastMCP
else:
    from mcp.server.mcpserver import Context
    from mcp.server.mcpserver import MCPServer as FastMCP


def new_server():
    server, counts = FastMCP("counter", log_level="CRITICAL"), Counter()

    @server.tool()
    def add(step: int, context: Context) -> int:
        """Adds to the count."""
        request = context.request_context.request  # None over stdio, where a process has one session
        counts[session := request and request.headers["mcp-session-id"]] += step
        return counts[session]

    @server.tool()
    def whoami() -> str:
        return f"{os.getpid()} {os.environ.get('WHO')}"

    @server.tool()
    async def hang():
        await asyncio.sleep(600)

    @server.tool()
    def crash():
        print("out of order", file=sys.stderr, flush=True)
        os._exit(1)

    return server


if __name__ == "__main__":
    new_server().run()
