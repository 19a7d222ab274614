"""The contract between the endpoint, which speaks the providers' APIs, and the episode that answers its requests."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from chatflow.data.images import ImageRef

Message = dict[str, Any]
CONTEXT_FULL = "context_length_exceeded"
"""OpenAI's error code for a full context. Frameworks shorten their history when they see it."""


@dataclass(frozen=True)
class Endpoint:
    """The address and the key by which an agent reaches the policy in one episode, through any API client."""

    base_url: str
    """For OpenAI's clients. It ends in `/v1`."""
    anthropic_base_url: str
    api_key: str
    """The episode's own random key, which ends with it."""


def proxy_exemption(env: Mapping[str, str]) -> dict[str, str]:
    """The variables by which clients reach the endpoint without any proxy that `env` names."""
    listed = f"{env.get('no_proxy', '')},{env.get('NO_PROXY', '')}".replace(",", " ").split()
    hosts = dict.fromkeys([*listed, "localhost", "127.0.0.1"])
    return dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if "*" in hosts else ",".join(hosts))


@dataclass(frozen=True)
class ChatRequest:
    """A request for the policy's next turn, in one form for all APIs."""

    messages: list[Message]
    """Each has a `role` (system, user, assistant or tool) and `content`. A system message may stand anywhere.

    The content is a string, or in a user's or a tool's message with images a list of parts.
    An assistant's may have `reasoning_content`, and `tool_calls` as
    `{"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}`. A tool's has `tool_call_id`.
    If the last message is the assistant's, the turn continues it.
    """
    tools: tuple[Message, ...] = ()
    """As `{"type": "function", "function": {"name": ..., "description": ..., "parameters": {...}}}`."""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    may_call_tools: bool = True
    """If False, the tools are still in the prompt, and a call that the model writes is returned as text."""
    one_call: bool = False
    """Whether the agent takes at most one tool call a turn, and so is given only the first."""


class ReplyCall(NamedTuple):
    """A tool call in a reply."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, eq=False)
class ChatReply:
    """One sampled turn, as the agent is to see it."""

    id: str
    """Letters and digits that identify the turn within its episode, and are the same in every run."""
    content: str
    reasoning: str
    calls: tuple[ReplyCall, ...]
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None
    """The request's stop string that ended the turn, which `content` does not hold."""
    prompt_tokens: int
    completion_tokens: int


class BadRequest(Exception):
    """A request that cannot be honoured. The agent gets status 400, which clients do not retry."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        """`code` is OpenAI's where it has one, such as `context_length_exceeded`, since frameworks look for it."""
        super().__init__(message)
        self.param, self.code = param, code


class ChatSession(Protocol):
    """One episode, as the endpoint sees it. All its methods are called on the endpoint's event loop."""

    async def complete(self, request: ChatRequest) -> ChatReply:
        """Samples a turn. Each call is a new sample, also for an equal request. Raises `BadRequest`."""

    async def read_image(self, encoded: str) -> ImageRef:
        """Checks an image that is given as a data URL or in base64. Raises `UnusableImage`."""

    def require_turns(self, count: int) -> None:
        """Raises `BadRequest` unless the episode has so many turns left."""

    def delivered(self, reply: ChatReply) -> None:
        """Says that the agent was sent this reply. Only then is its turn trained. A second call changes nothing."""

    def count_tokens(self, request: ChatRequest) -> int:
        """The length of the context that `complete` would sample from. Raises `BadRequest`."""
