"""Errors, in the form of each provider."""

from aiohttp import web

from chatflow.agents.api.fields import Json
from chatflow.agents.chat import CONTEXT_FULL

TOO_LONG = "prompt is too long"  # LangChain and others know a full context by these words, and not by its code.
ANTHROPIC_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}


class HttpError(Exception):
    """An error with another status than `BadRequest`'s. It is never 408, 409 or 429, which clients retry."""

    def __init__(self, status: int, message: str, code: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def error_response(anthropic: bool, status: int, message: str, code: str | None, param: str | None) -> web.Response:
    if code == CONTEXT_FULL and TOO_LONG not in message:
        message = f"{TOO_LONG}: {message}"
    body: Json
    if anthropic:
        kind = ANTHROPIC_TYPES.get(status, "invalid_request_error")
        body = {"type": "error", "error": {"type": kind, "message": message}}
    else:
        kind = "server_error" if status == 500 else "invalid_request_error"
        body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
    return web.json_response(body, status=status, headers={"x-should-retry": "false"})
