"""An agent's episode as a tree of sampled turns, and the search for the turns that a request repeats."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from chatflow.agents.chat import ChatReply, ChatRequest, Message
from chatflow.envs.chat_encoder import WrittenTurn
from chatflow.envs.scanner import ReasoningTags

_INLINE_REASONING = re.compile(r"\s*<(think|thinking)>(.*?)</\1>(.*)", re.DOTALL)


def digest(*values: Any) -> str:
    """A hash of JSON values, in which an `ImageRef` counts by its own digest."""
    return hashlib.blake2b(
        json.dumps(values, sort_keys=True, default=attrgetter("digest")).encode(), digest_size=12
    ).hexdigest()


@dataclass(eq=False)
class TurnContext:
    """The tokens that a turn is sampled from: all those of the turn that it `extends`, if any, and then `added`."""

    extends: "Node | None"
    added: list[int]
    messages: list[Message]
    """What `added` stands for."""
    outline: list[Message]
    """The whole chat so far, as `ChatEncoder` shows it to the template."""
    opened: ReasoningTags | None = None
    """The reasoning that an unfinished last message has begun."""

    @property
    def length(self) -> int:
        return len(self.added) + (self.extends.length if self.extends else 0)

    @property
    def prompt_length(self) -> int:
        """The tokens before the first sampled one of its branch."""
        return self.extends.prompt_length if self.extends else len(self.added)


@dataclass(eq=False)
class Node:
    """One turn of the model. Until it has been sampled, it has no `reply`."""

    id: str
    """A digest of all that decides its tokens within the episode, which seeds them. Timing plays no part."""
    repeat: int
    """How many equal requests came before its own."""
    depth: int
    """The turns of its conversation up to it, itself included."""
    settings: tuple[Any, ...]
    """Its request's limit and stop strings."""
    context: TurnContext
    prompt_length: int
    length: int
    """The tokens of its context and, once it has been sampled, its own."""
    rollout: int
    """Which of the episode's rollouts holds those tokens."""
    prefill: str
    """The beginning of its message, if the request gave one for the model to continue."""
    written: WrittenTurn = field(default_factory=lambda: WrittenTurn([], (), 0))
    reply: ChatReply | None = None
    message: Message = field(default_factory=dict)
    """The turn as a message of the transcript."""
    text: str = ""
    delivered: bool = False

    def path(self) -> list["Node"]:
        """The turns whose tokens its own follow, from the first, and then itself."""
        path = [self]
        while earlier := path[-1].context.extends:
            path.append(earlier)
        return path[::-1]


class Match(NamedTuple):
    """The turns of the tree that a request's history repeats, which decide where its own turn belongs."""

    turns: list[Node]
    """The sampled turns that its history repeats, in order."""
    ends: list[int]
    """For each of those, the index of the message after it."""
    key: str
    """The key of its turn in the tree: a hash of the last of those turns, and of the whole messages after it."""
    unfinished: Node | None
    """A turn that was cut off, which the request's last message repeats so that the model goes on with it."""


class Tree:
    """The turns of one episode."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        """In the order of their requests, which no result may depend on."""
        self._by_key: dict[str, list[Node]] = {}

    def add(self, key: str, node: Node) -> None:
        self.nodes.append(node)
        self._by_key.setdefault(key, []).append(node)

    def locate(self, request: ChatRequest, normalized: Sequence[Message]) -> Match:
        """Finds the turns that a request repeats. `normalized` are its messages without the agent's own call ids."""
        matched, ends, key = list[Node](), list[int](), digest(request.tools)
        for at, (given, message) in enumerate(zip(request.messages, normalized, strict=True)):
            node = self._repeated_turn(key, given, request) if given["role"] == "assistant" else None
            if given["role"] == "assistant" and at == len(normalized) - 1:
                was_cut = node and node.reply and node.reply.finish_reason == "length" and not node.reply.calls
                return Match(matched, ends, key, node if was_cut else None)
            if node:
                matched, ends, key = [*matched, node], [*ends, at + 1], node.id
            else:
                key = digest(key, message)
        return Match(matched, ends, key, None)

    def leaves(self) -> list[Node]:
        """The delivered turns that none extends, in an order that depends only on what they are."""
        delivered = [node for node in self.nodes if node.delivered]
        extended = {earlier for node in delivered for earlier in node.path()[:-1]}
        return sorted((node for node in delivered if node not in extended), key=sort_key)

    def _repeated_turn(self, key: str, message: Message, request: ChatRequest) -> Node | None:
        """The turn that `message` repeats. Of several that read alike, it is always the same one."""

        def preference(node: Node) -> tuple[Any, ...]:
            assert node.reply
            ids = [call.get("id") for call in message.get("tool_calls") or ()]
            return (
                ids != [call.id for call in node.reply.calls],
                not node.delivered,
                message["content"] != node.prefill + node.reply.content,
                (message.get("reasoning_content") or "") != node.reply.reasoning,
                node.settings != (request.max_tokens, request.stop),
                *sort_key(node),
            )

        return min(
            (node for node in self._by_key.get(key, ()) if _repeats(message, node)), key=preference, default=None
        )


def sort_key(node: Node) -> tuple[int, int, str]:
    """Orders turns by what they are, and not by when their requests arrived."""
    return node.depth, node.repeat, node.id


def _repeats(message: Message, node: Node) -> bool:
    """Whether `message` is the node's turn, changed only as clients change what they send back."""
    if (reply := node.reply) is None:
        return False
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
    if calls != [(call.name, call.arguments) for call in reply.calls]:
        return False
    whole = node.prefill + reply.content
    contents = {whole.strip(), (whole + (reply.stop_string or "")).strip()}  # some put the stop string back
    return any(
        content.strip() in contents and reasoning.strip() in ("", reply.reasoning.strip())
        for reasoning, content in _reasoning_and_words(message)
    )


def _reasoning_and_words(message: Message) -> Iterator[tuple[str, str]]:
    """Each way to read a message as reasoning and words. Some clients move the reasoning into the words, in tags."""
    yield message.get("reasoning_content") or "", message["content"]
    if inline := _INLINE_REASONING.fullmatch(message["content"]):
        yield inline[2], inline[3]
