"""Finds the tokens that an agent's request is answered from. Turns that the model has sampled keep their ids."""

import bisect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from chatflow.agents.chat import BadRequest, ChatRequest, Message
from chatflow.agents.messages import fitted, in_call_order, numbered
from chatflow.agents.tree import Context, Node, Place
from chatflow.config.schema import EpisodeConfig
from chatflow.envs.chat_encoder import ChatEncoder
from chatflow.envs.content import outlined
from chatflow.envs.results import cut_results
from chatflow.envs.scanner import ReasoningTags
from chatflow.envs.turns import TurnReader
from chatflow.records.errors import Refused
from chatflow.tokenization.tokenizer import FarTooLong, Tokenizer

CONTEXT_FULL = "context_length_exceeded"
"""OpenAI's code for it. Frameworks shorten their history when they see it."""


class ContextBuilder:
    """The encoder of one episode's requests. `row` is the data's, and `context` the model's length."""

    def __init__(
        self, tokenizer: Tokenizer, row: Mapping[str, Any], limits: EpisodeConfig, context: int | None
    ) -> None:
        self._tokenizer, self._row, self._limits, self._context = tokenizer, row, limits, context
        self._texts: dict[Node, str] = {}

    def normal(self, request: ChatRequest) -> list[Message]:
        """The request's messages, with nothing in them that the agent's framework chose at random."""
        return in_call_order(numbered(request.messages, TurnReader.of(self._tokenizer).reasoning_key))

    def encoder(self, request: ChatRequest) -> ChatEncoder:
        has_calls = any(message["role"] == "tool" or message.get("tool_calls") for message in request.messages)
        return ChatEncoder(self._tokenizer, self._tokenizer.plain(request.tools), spells_calls=has_calls)

    def build(self, request: ChatRequest, messages: Sequence[Message], place: Place) -> Context:
        """`messages` are the request's `normal` ones. Raises `BadRequest` if the template cannot write them."""
        encoder = self.encoder(request)
        try:
            if self._limits.history == "template":
                return self._as_the_template_writes(encoder, messages, place)
            if cut := place.unfinished:
                return Context(cut, [], [], cut.context.outline, self._reasoning_left_open(encoder, cut))
            if place.matched:
                with suppress(Refused):  # the template may take the whole chat, where it rejects the outline
                    return self._extension(encoder, place.matched[-1], messages[place.ends[-1] :])
            return self._root(encoder, messages)
        except FarTooLong as error:
            raise BadRequest(f"The context window is exceeded: {error}.", "messages", CONTEXT_FULL) from None
        except Refused as error:
            raise BadRequest(f"The messages cannot be written: {error}", "messages") from None

    def _root(self, encoder: ChatEncoder, messages: Sequence[Message]) -> Context:
        shown = self._shown(messages, begins_chat=True)
        chat: Any = self._tokenizer.plain_prompt(shown, self._row)
        ids = encoder.encode_prompt(chat, self._context)
        return Context(None, ids, shown, _whole(chat), encoder.open_reasoning(chat))

    def _extension(self, encoder: ChatEncoder, turn: Node, messages: Sequence[Message]) -> Context:
        shown, outline = self._shown(messages, begins_chat=False), turn.context.outline
        room = None if self._context is None else max(self._context - turn.length, 1)
        ids = encoder.encode_after(outline, turn.written, shown, room)
        plain = self._tokenizer.plain(list(map(outlined, _whole(shown))))
        outline = [*outline, dict(encoder.stand_in(turn.written)), *plain]
        begun = shown[len(plain) :]
        opened = encoder.open_reasoning([*outline, *self._tokenizer.plain(begun)]) if begun else None
        return Context(turn, ids, shown, outline, opened)

    def _as_the_template_writes(self, encoder: ChatEncoder, messages: Sequence[Message], place: Place) -> Context:
        """The template's text of the whole chat, in which sampled ids stand for as much as they spell."""
        root = self._root(encoder, messages)
        ids = root.added
        text = self._tokenizer.decode(ids, special=True) if place.matched else ""
        for turn, end in zip(place.matched[::-1], place.ends[::-1], strict=True):
            if text.startswith(spelled := self._text(turn)) and (count := self._tokens_that_spell(spelled, ids)):
                later = self._shown(messages[end:], begins_chat=False)
                return Context(turn, ids[count:], later, root.outline, root.opened)
        return root

    def _tokens_that_spell(self, text: str, ids: list[int]) -> int:
        """How many of the first `ids` spell exactly `text`, or 0 if it ends inside a token."""

        def spelled(count: int) -> str:
            return self._tokenizer.decode(ids[:count], special=True)

        count = bisect.bisect_right(range(len(ids)), len(text), key=lambda count: len(spelled(count))) - 1
        return count if spelled(count) == text else 0

    def _text(self, turn: Node) -> str:
        if turn not in self._texts:
            ids = [token for node in turn.path() for token in (*node.context.added, *node.written.tokens)]
            self._texts[turn] = self._tokenizer.decode(ids, special=True)
        return self._texts[turn]

    def _reasoning_left_open(self, encoder: ChatEncoder, turn: Node) -> ReasoningTags | None:
        scanner, decode = encoder.reader.scanner, self._tokenizer.decode
        opened = turn.context.opened or scanner.opened_by(decode(turn.context.added[-64:], special=True))
        return scanner.scan(decode(turn.written.tokens, special=True), None, opened).unclosed

    def _shown(self, messages: Sequence[Message], begins_chat: bool) -> list[Message]:
        """The messages as the model reads them."""

        def cut(message: Message) -> Message:
            (content,) = cut_results(self._tokenizer, [message["content"]], self._limits.max_result_tokens, None, len)
            return message | {"content": content}

        shortened = [cut(message) if message["role"] == "tool" else message for message in messages]
        return fitted(self._tokenizer.template, shortened, begins_chat)


def _whole(messages: Sequence[Message]) -> list[Message]:
    """The messages without a last one that the model is to finish."""
    return list(messages[:-1] if messages[-1]["role"] == "assistant" else messages)
