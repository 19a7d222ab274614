"""An MCP server with a counter for each session. As a script, it serves over stdio."""

import asyncio
import os
import sys
import weakref

from mcp.server.fastmcp import Context, FastMCP


def new_server():
    server, counts = FastMCP("counter", log_level="CRITICAL"), weakref.WeakKeyDictionary()

    @server.tool()
    def add(step: int, context: Context) -> int:
        """Adds to the count."""
        counts[context.session] = counts.get(context.session, 0) + step
        return counts[context.session]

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
