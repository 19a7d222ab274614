"""The HTTP server that all the episodes of a process share. A request's key says which episode it belongs to."""

import asyncio
import contextlib
import logging
import resource
import secrets
from collections.abc import Callable

import xxhash
from aiohttp import web

from chatflow.agents.api import chat_completions, limits, messages, model_list
from chatflow.agents.api.answers import Answers
from chatflow.agents.api.errors import HttpError, error_response
from chatflow.agents.api.exchange import Exchange
from chatflow.agents.api.fields import Fields, parse_object, shown
from chatflow.agents.api.images import read_images
from chatflow.agents.api.responses import Responses
from chatflow.agents.chat import BadRequest, ChatSession, Endpoint

BACKLOG = 4096
OPEN_FILES = 65_536  # An agent in this process holds both ends of each of its connections.
ROUTES = (
    "POST /v1/chat/completions, /v1/responses, /v1/messages and /v1/messages/count_tokens, "
    "and GET /v1/models and /v1/responses/ID"
)
_log = logging.getLogger(__name__)


class OpenEpisode:
    """What the server keeps for an episode while its key is valid."""

    def __init__(self, session: ChatSession) -> None:
        self.session = session
        self.answers = Answers(session)
        self.responses = Responses()
        self.ended = False

    def check_open(self) -> None:
        if self.ended:
            raise HttpError(401, "The episode ended before this request was answered.", "invalid_api_key")


class EndpointServer:
    """The server of OpenAI's and Anthropic's APIs, on the loopback. Call every method on the loop that ran `start`."""

    def __init__(self) -> None:
        self._episodes: dict[str, OpenEpisode] = {}
        self._warned: set[str] = set()

    async def start(self) -> None:
        _raise_open_file_limit()
        # Cancelling the handler of a client that left is how the server learns that an answer was not delivered.
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=BACKLOG).start()
        self._address = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    def open(self, session: ChatSession) -> Endpoint:
        key = f"sk-{secrets.token_hex(24)}"
        self._episodes[key] = OpenEpisode(session)
        return Endpoint(f"{self._address}/v1", self._address, key)

    def end(self, endpoint: Endpoint) -> None:
        """Expires the key, and cancels the turns that are being sampled. A second call changes nothing."""
        self._end(endpoint.api_key)

    async def stop(self) -> None:
        for key in list(self._episodes):
            self._end(key)
        await self._runner.cleanup()

    def _end(self, key: str) -> None:
        if episode := self._episodes.pop(key, None):
            episode.ended = True
            episode.answers.cancel()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        anthropic = request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
        try:
            return await self._route(request, self._episode_of(request), anthropic)
        except BadRequest as error:
            return error_response(anthropic, 400, str(error), error.code, error.param)
        except HttpError as error:
            return error_response(anthropic, error.status, str(error), error.code, None)
        except Exception as error:
            _log.exception("The agents' endpoint failed to answer a request: %r", error)
            return error_response(anthropic, 500, f"The endpoint failed: {error!r}", None, None)

    def _episode_of(self, request: web.BaseRequest) -> OpenEpisode:
        # Anthropic's client sends both headers if it also finds a token in the environment.
        for key in (request.headers.get("authorization", "").rpartition(" ")[2], request.headers.get("x-api-key")):
            if key in self._episodes:
                return self._episodes[key]
        fault = "The API key is wrong, or its episode has ended. Use the key that this episode's agent was given."
        raise HttpError(401, fault, "invalid_api_key")

    async def _route(self, request: web.BaseRequest, episode: OpenEpisode, anthropic: bool) -> web.StreamResponse:
        match request.method, *request.path.strip("/").split("/"):
            case "POST", "v1", "chat", "completions":
                return await self._answer(request, episode, chat_completions.read)
            case "POST", "v1", "responses":
                return await self._answer(request, episode, episode.responses.read)
            case "POST", "v1", "messages":
                return await self._answer(request, episode, messages.read)
            case "POST", "v1", "messages", "count_tokens":
                exchange = messages.read(Fields(parse_object(await _body(request, episode))))
                await read_images(exchange.request, episode.session)
                episode.check_open()
                return web.json_response({"input_tokens": episode.session.count_tokens(exchange.request)})
            case "GET", "v1", "responses", response_id:
                if stored := episode.responses.stored.get(response_id):
                    return web.json_response(stored.response)
                raise HttpError(404, f"This episode has stored no response {shown(response_id)}.", "not_found")
            case "GET", "v1", "models":
                return web.json_response(model_list.models(anthropic))
            case "GET", "v1", "models", *name:
                return web.json_response(model_list.model("/".join(name), anthropic))
        fault = f"There is no route {request.method} {shown(request.path)}. The endpoint serves {ROUTES}."
        raise HttpError(404, fault, "unknown_url")

    async def _answer(
        self, request: web.BaseRequest, episode: OpenEpisode, read: Callable[[Fields], Exchange]
    ) -> web.StreamResponse:
        body = await _body(request, episode)
        digest = request.raw_path.encode(errors="replace") + xxhash.xxh3_128_digest(body)
        retries = _retry_count(request)
        if (answer := episode.answers.retried(digest, retries)) is None:
            exchange = read(Fields(parse_object(body)))
            for warning in exchange.warnings - self._warned:
                self._warned.add(warning)
                _log.warning(warning)
            answer = episode.answers.begin(digest, retries, exchange)
        answer.waiting += 1
        try:
            await asyncio.wait([answer.task])
            episode.check_open()
            if answer.task.cancelled():
                raise BadRequest("The episode is ending, so the turn was not sampled.")
            sampled = answer.task.result()
            response = web.Response(body=sampled.body, content_type=sampled.content_type, charset="utf-8")
            try:
                await response.prepare(request)
                await response.write_eof()
            except ConnectionError:
                return response
        finally:
            answer.waiting -= 1
        answer.sent = True
        if not episode.ended:
            for reply in sampled.replies:
                episode.session.delivered(reply)
        return response


async def _body(request: web.BaseRequest, episode: OpenEpisode) -> bytes:
    too_large = HttpError(413, f"The body is over the limit of {limits.MAX_BODY_BYTES >> 20} MiB.", "request_too_large")
    if (request.content_length or 0) > limits.MAX_BODY_BYTES:
        raise too_large
    chunks, size = [], 0
    try:
        if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")  # curl waits for this before a large body.
        async for chunk in request.content.iter_any():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limits.MAX_BODY_BYTES:
                raise too_large
    except (web.RequestPayloadError, ConnectionError) as error:
        raise BadRequest(f"The body could not be read: {error}") from None
    episode.check_open()
    return b"".join(chunks)


def _retry_count(request: web.BaseRequest) -> int:
    """Which attempt at a request this is. OpenAI's and Anthropic's clients number them from 0, in a header."""
    try:
        return max(0, int(request.headers.get("x-stainless-retry-count", "0")))
    except ValueError:
        return 0


def _raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS allows less than the hard limit that it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
