"""A running endpoint whose episodes answer from a script, for tests of the APIs and of real clients."""

import asyncio
import contextlib
import http.client
import json
import threading
from typing import NamedTuple
from urllib.parse import urlsplit

from chatflow.agents.api.server import EndpointServer
from chatflow.agents.chat import ChatReply, ReplyCall


def turn(content="", *calls, reasoning="", finish_reason=None, stop_string=None):
    """A line of a script. A call is a name and its arguments."""
    return content, reasoning, calls, finish_reason or ("tool_calls" if calls else "stop"), stop_string


class ScriptedSession:
    """Answers with the script's turns or raises its errors, and then with "turn N". It waits while it is held."""

    def __init__(self, script, held):
        self.script, self.requests, self.sent, self.cancelled = list(script), [], [], 0
        self.released = asyncio.Event()
        if not held:
            self.released.set()

    async def complete(self, request):
        number = len(self.requests)
        self.requests.append(request)
        line = self.script[number] if number < len(self.script) else turn(f"turn {number}")
        if isinstance(line, Exception):
            raise line
        try:
            await self.released.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        content, reasoning, calls, finish_reason, stop_string = line
        calls = tuple(
            ReplyCall(f"call_{number}_{index}", *call)
            for index, call in enumerate(calls[: 1 if request.one_call else None])
        )
        return ChatReply(f"t{number}", content, reasoning, calls, finish_reason, stop_string, 11, 5)

    def require_turns(self, count):
        pass

    def delivered(self, reply):
        if reply.id not in self.sent:
            self.sent.append(reply.id)

    def count_tokens(self, request):
        return sum(len(message["content"]) for message in request.messages) + 100 * len(request.tools)


class Answer(NamedTuple):
    status: int
    text: str
    headers: dict

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        lines = [line.removeprefix("data: ") for line in self.text.split("\n") if line.startswith("data: ")]
        return [json.loads(line) for line in lines if line != "[DONE]"]


class ScriptedEpisode:
    def __init__(self, served, session):
        self.served, self.session = served, session
        self.endpoint = served.call(served.server.open, session)
        self.requests = session.requests

    @property
    def delivered(self):
        return self.served.call(list, self.session.sent)

    def release(self):
        self.served.call(self.session.released.set)

    def end(self):
        self.served.call(self.served.server.end, self.endpoint)

    def send(self, path, body=None, headers=()):
        """Sends a request, and returns its connection without waiting for the answer."""
        connection = http.client.HTTPConnection(urlsplit(self.endpoint.base_url).netloc, timeout=60)
        headers = {"authorization": f"Bearer {self.endpoint.api_key}", **dict(headers)}
        payload = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", f"/v1/{path}", payload, headers)
        return connection

    def ask(self, path, body=None, headers=()):
        return answer_on(self.send(path, body, headers))


def answer_on(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Answer(response.status, response.read().decode(), dict(response.headers))


class Served:
    """A server on a loop in a thread of its own."""

    def __init__(self):
        self.server, self.loop = EndpointServer(), asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)

    def __enter__(self):
        self.thread.start()
        self.run(self.server.start())
        return self

    def __exit__(self, *error):
        self.run(self.server.stop())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(60)

    def call(self, function, *arguments):
        async def called():
            return function(*arguments)

        return self.run(called())

    def episode(self, *script, held=False):
        return ScriptedEpisode(self, ScriptedSession(script, held))
