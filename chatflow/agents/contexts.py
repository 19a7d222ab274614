"""Finds the tokens that an agent's request is answered from. Turns that the model has sampled keep their ids."""

import bisect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from chatflow.agents.chat import CONTEXT_FULL, BadRequest, ChatRequest, Message
from chatflow.agents.messages import fit_roles, in_call_order, with_numbered_calls
from chatflow.agents.tree import Match, Node, TurnContext
from chatflow.config.schema import EpisodeConfig
from chatflow.envs.chat_encoder import ChatEncoder
from chatflow.envs.content import outlined
from chatflow.envs.results import cut_results
from chatflow.envs.scanner import ReasoningTags
from chatflow.envs.turns import TurnReader
from chatflow.records.errors import Refused
from chatflow.tokenization.tokenizer import FarTooLong, Tokenizer


class ContextBuilder:
    """The encoder of one episode's requests. `row` is the episode's row of the data."""

    def __init__(
        self, tokenizer: Tokenizer, row: Mapping[str, Any], limits: EpisodeConfig, context_length: int | None
    ) -> None:
        self._tokenizer, self._row, self._limits, self._context_length = tokenizer, row, limits, context_length
        self._texts: dict[Node, str] = {}

    def normalized(self, request: ChatRequest) -> list[Message]:
        """The request's messages, with nothing in them that the agent's framework chose at random."""
        return in_call_order(with_numbered_calls(request.messages, TurnReader.of(self._tokenizer).reasoning_key))

    def encoder(self, request: ChatRequest) -> ChatEncoder:
        has_calls = any(message["role"] == "tool" or message.get("tool_calls") for message in request.messages)
        return ChatEncoder(self._tokenizer, self._tokenizer.plain(request.tools), spells_calls=has_calls)

    def build(self, request: ChatRequest, messages: Sequence[Message], match: Match) -> TurnContext:
        """The context for a request with these `normalized` messages. Raises `BadRequest` if it cannot be written."""
        encoder = self.encoder(request)
        try:
            if self._limits.history == "template":
                return self._as_the_template_writes(encoder, messages, match)
            if cut := match.unfinished:
                return TurnContext(cut, [], [], cut.context.outline, self._reasoning_left_open(encoder, cut))
            if match.turns:
                with suppress(Refused):  # the template may take the whole chat, where it rejects the outline
                    return self._extension(encoder, match.turns[-1], messages[match.ends[-1] :])
            return self._root(encoder, messages)
        except FarTooLong as error:
            raise BadRequest(f"The context window is exceeded: {error}.", "messages", CONTEXT_FULL) from None
        except Refused as error:
            raise BadRequest(f"The messages cannot be written: {error}", "messages") from None

    def _root(self, encoder: ChatEncoder, messages: Sequence[Message]) -> TurnContext:
        """The context of a request that repeats no turn: the template's tokens for the whole chat."""
        shown = self._shown(messages, begins_chat=True)
        chat: Any = self._tokenizer.plain_prompt(shown, self._row)
        ids = encoder.encode_prompt(chat, self._context_length)
        return TurnContext(None, ids, shown, _without_prefill(chat), encoder.open_reasoning(chat))

    def _extension(self, encoder: ChatEncoder, turn: Node, messages: Sequence[Message]) -> TurnContext:
        """The context that keeps the tokens up to the end of `turn`, and adds those of the `messages` after it."""
        shown, outline = self._shown(messages, begins_chat=False), turn.context.outline
        room = None if self._context_length is None else max(self._context_length - turn.length, 1)
        ids = encoder.encode_after(outline, turn.written, shown, room)
        plain = self._tokenizer.plain(list(map(outlined, _without_prefill(shown))))
        outline = [*outline, dict(encoder.stand_in(turn.written)), *plain]
        prefill = shown[len(plain) :]
        opened = encoder.open_reasoning([*outline, *self._tokenizer.plain(prefill)]) if prefill else None
        return TurnContext(turn, ids, shown, outline, opened)

    def _as_the_template_writes(self, encoder: ChatEncoder, messages: Sequence[Message], match: Match) -> TurnContext:
        """The context for `history: template`, which has the template's text of the whole chat.

        It extends the latest repeated turn whose tokens, with all before them, still decode to that text's beginning.
        """
        root = self._root(encoder, messages)
        ids = root.added
        text = self._tokenizer.decode(ids, special=True) if match.turns else ""
        for turn, end in zip(match.turns[::-1], match.ends[::-1], strict=True):
            if text.startswith(spelled := self._text(turn)) and (count := self._tokens_that_spell(spelled, ids)):
                later = self._shown(messages[end:], begins_chat=False)
                return TurnContext(turn, ids[count:], later, root.outline, root.opened)
        return root

    def _tokens_that_spell(self, text: str, ids: list[int]) -> int:
        """How many of the first `ids` spell exactly `text`, or 0 if it ends inside a token."""

        def spelled(count: int) -> str:
            return self._tokenizer.decode(ids[:count], special=True)

        count = bisect.bisect_right(range(len(ids)), len(text), key=lambda count: len(spelled(count))) - 1
        return count if spelled(count) == text else 0

    def _text(self, turn: Node) -> str:
        """The decoded tokens of a turn and of its whole context."""
        if turn not in self._texts:
            ids = [token for node in turn.path() for token in (*node.context.added, *node.written.tokens)]
            self._texts[turn] = self._tokenizer.decode(ids, special=True)
        return self._texts[turn]

    def _reasoning_left_open(self, encoder: ChatEncoder, turn: Node) -> ReasoningTags | None:
        scanner, tokenizer = encoder.reader.scanner, self._tokenizer
        opened = turn.context.opened or scanner.opened_by(tokenizer, turn.context.added)
        return scanner.scan(tokenizer.decode(turn.written.tokens, special=True), None, opened).unclosed

    def _shown(self, messages: Sequence[Message], begins_chat: bool) -> list[Message]:
        """The messages as the model reads them."""

        def cut(message: Message) -> Message:
            (content,) = cut_results(self._tokenizer, [message["content"]], self._limits.max_result_tokens, None, len)
            return message | {"content": content}

        shortened = [cut(message) if message["role"] == "tool" else message for message in messages]
        return fit_roles(self._tokenizer.template, shortened, begins_chat)


def _without_prefill(messages: Sequence[Message]) -> list[Message]:
    """The messages without a last one that the model is to finish."""
    return list(messages[:-1] if messages[-1]["role"] == "assistant" else messages)
