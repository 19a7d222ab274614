"""A TCP relay in front of the object store, which counts the bytes sent to it and can stage an outage."""

import asyncio
import threading
from contextlib import suppress


class Relay:
    def __init__(self, target_port):
        self.sent = 0
        self.is_down = False
        self._target_port, loop = target_port, asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.port = server.sockets[0].getsockname()[1]
        self._connections = set()  # the loop holds its tasks only weakly
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def _serve(self, from_client, to_client):
        self._connections.add(task := asyncio.current_task())
        task.add_done_callback(self._connections.discard)
        from_store, to_store = await asyncio.open_connection("127.0.0.1", self._target_port)
        await asyncio.gather(self._copy(from_client, to_store, True), self._copy(from_store, to_client, False))

    async def _copy(self, source, sink, counts):
        with suppress(OSError):
            while (data := await source.read(1 << 16)) and not self.is_down:
                self.sent += len(data) if counts else 0
                sink.write(data)
                await sink.drain()
        sink.close()
