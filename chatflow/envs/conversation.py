"""The tokens of one episode: it encodes the prompt and each observation, and reads each turn of the model."""

from collections.abc import Sequence
from typing import Any, Protocol

from chatflow.data.images import images_in
from chatflow.envs.added_tokens import AddedTokens
from chatflow.envs.call_formats import FORMATS
from chatflow.envs.chat_encoder import ChatEncoder, WrittenTurn
from chatflow.envs.content import Content, outlined
from chatflow.envs.scanner import Scanner
from chatflow.envs.turns import Turn, call_id
from chatflow.records.errors import Refused
from chatflow.tokenization.examples import as_chat
from chatflow.tokenization.template import QUESTION, Message, Messages
from chatflow.tokenization.tokenizer import Prompt, Tokenizer

_TEXT_SCANNER = Scanner(FORMATS)  # without a chat template, any model's framing may occur


class Conversation(Protocol):
    """A sequence of tokens that only grows. The model's turns keep their sampled ids, and are not encoded again."""

    prompt_ids: list[int]

    def read_turn(self, tokens: list[int], before: list[int]) -> Turn:
        """Reads the model's next turn, which follows the prompt or observation `before`."""

    def result_message(self, index: int, content: Content) -> dict[str, Any]:
        """The message that answers the last turn's call of this index."""

    def encode_observation(self, replies: Messages, room: int | None = None) -> list[int]:
        """The tokens that would stand between the last turn and the next. Nothing in `replies` is a control token.

        If they are far more than `room`, some may be missing.
        """


def begin_conversation(
    tokenizer: Tokenizer, prompt: Prompt, tools: Sequence[Message], limit: int | None, context: int | None = None
) -> Conversation:
    """Encodes the prompt, cut to `limit` tokens not counting the tools, and returns its conversation.

    A prompt that is far over the model's `context` raises `FarTooLong`.
    """
    if isinstance(prompt, str) and not tools:
        return _TextConversation(tokenizer, prompt, limit, context)
    if tools and not tokenizer.hf.chat_template:
        raise Refused(f"tools need a chat template, and {tokenizer.hf.name_or_path} has none; use a chat model")
    chat = as_chat(prompt)
    return _ChatConversation(tokenizer, tokenizer.shorten_chat(chat, limit, None) if limit else chat, tools, context)


class _TextConversation:
    """A conversation after a text prompt, to which each observation is appended as it is."""

    def __init__(self, tokenizer: Tokenizer, prompt: str, limit: int | None, context: int | None) -> None:
        self._tokenizer, self.prompt_ids = tokenizer, tokenizer.encode_prompt(prompt, limit, context=context)
        self._opened = _TEXT_SCANNER.opened_by(tokenizer, self.prompt_ids)

    def read_turn(self, tokens: list[int], before: list[int]) -> Turn:
        text = self._tokenizer.decode(tokens, after=before)
        decoded = AddedTokens.of(self._tokenizer).decode(self._tokenizer, tokens, before)
        scan = _TEXT_SCANNER.scan(decoded.text, None, self._opened, decoded.is_token)
        self._opened = None  # only the prompt opens reasoning, and no observation does
        message = {"role": "assistant", "content": text}
        return Turn(text, message, [], text, scan.after_reasoning(decoded.without_special))

    def result_message(self, index: int, content: Content) -> dict[str, Any]:
        raise IndexError("a turn after a text prompt has no calls")

    def encode_observation(self, replies: Messages, room: int | None = None) -> list[int]:
        if any(images_in(replies)):
            raise Refused("it has an image, which cannot follow a prompt that is text; give the prompt as messages")
        return self._tokenizer.encode_sequel(self._tokenizer.plain(replies[0]["content"]), room)


class _ChatConversation:
    """A conversation whose observations the chat template writes."""

    def __init__(self, tokenizer: Tokenizer, chat: Messages, tools: Sequence[Message], context: int | None) -> None:
        self._tokenizer, self._encoder = tokenizer, ChatEncoder(tokenizer, tools)
        self.prompt_ids = self._encoder.encode_prompt(chat, context)
        self._opened = self._encoder.open_reasoning(chat)
        # The model finishes a message that the prompt began.
        self._outline = list(chat[:-1] if chat[-1]["role"] == "assistant" else chat)
        self._last = WrittenTurn([], (), 0)
        self._replies: Messages = ()  # as they were last encoded, which is as the model reads them

    def read_turn(self, tokens: list[int], before: list[int]) -> Turn:
        if self._last.tokens:  # the previous turn and its replies now join the outline
            replies = [self.result_message(at, ".") for at in range(len(self._last.called))]
            if any(images_in(self._replies)):
                replies = list(map(outlined, self._replies))
            self._outline += [self._encoder.stand_in(self._last), *self._tokenizer.plain(replies or [dict(QUESTION)])]
            self._opened = None
        turn = self._encoder.read_turn(tokens, before, self._opened)
        earlier_calls = self._last.earlier_calls + len(self._last.called)
        self._last = WrittenTurn(tokens, [call.name for call in turn.calls], earlier_calls)
        if self._encoder.reader.needs_ids:
            readable = (at for at, call in enumerate(turn.calls) if call.error is None)
            for at, entry in zip(readable, turn.message.get("tool_calls", ()), strict=True):
                entry["id"] = call_id(earlier_calls + at)
        return turn

    def result_message(self, index: int, content: Content) -> dict[str, Any]:
        message = {"role": "tool", "name": self._last.called[index] or "unknown", "content": content}
        if not self._encoder.reader.needs_ids:
            return message
        return message | {"tool_call_id": call_id(self._last.earlier_calls + index)}

    def encode_observation(self, replies: Messages, room: int | None = None) -> list[int]:
        self._replies = replies
        return self._encoder.encode_after(self._outline, self._last, replies, room)
