"""The tokens of one episode: it encodes the prompt and each observation, and reads each turn of the model."""

import uuid
from collections.abc import Sequence
from typing import Any, Protocol

from chatflow.envs.call_formats import ToolCall
from chatflow.envs.scanner import ReasoningTags
from chatflow.envs.turns import Turn, TurnReader, call_entry, call_id
from chatflow.records.errors import Refused
from chatflow.tokenization.examples import as_chat, common_length
from chatflow.tokenization.spelled_tools import spelled_out, with_calls_as_text
from chatflow.tokenization.template import ANSWER, CALLING, QUESTION, ChatTemplate, Message, Messages, Tools
from chatflow.tokenization.tokenizer import Prompt, Tokenizer

_HERE = uuid.uuid4().hex  # marks the end of the model's turn in a rendered chat, and no text can guess it


class Conversation(Protocol):
    """A sequence of tokens that only grows. The model's turns keep their sampled ids, and are not encoded again."""

    prompt_ids: list[int]

    def read_turn(self, tokens: list[int], before: list[int]) -> Turn:
        """Reads the model's next turn, which follows the prompt or observation `before`."""

    def result_message(self, index: int, content: str) -> dict[str, Any]:
        """The message that answers the last turn's call of this index."""

    def encode_observation(self, replies: Messages, room: int | None = None) -> list[int]:
        """The tokens that would stand between the last turn and the next. Nothing in `replies` is a control token.

        If they are far more than `room`, some may be missing.
        """


def begin_conversation(
    tokenizer: Tokenizer, prompt: Prompt, tools: Sequence[Message], limit: int | None, context: int | None = None
) -> Conversation:
    """`limit` is the number of tokens to which the prompt is cut, not counting the tools.

    A prompt that is far over the model's `context` raises `FarTooLong`.
    """
    if isinstance(prompt, str) and not tools:
        return _Text(tokenizer, prompt, limit, context)
    if tools and not tokenizer.hf.chat_template:
        raise Refused(f"tools need a chat template, and {tokenizer.hf.name_or_path} has none; use a chat model")
    chat = as_chat(prompt)
    return _Chat(tokenizer, tokenizer.shorten_chat(chat, limit, None) if limit else chat, tools, context)


class _Text:
    """A conversation after a text prompt, to which each observation is appended as it is."""

    def __init__(self, tokenizer: Tokenizer, prompt: str, limit: int | None, context: int | None) -> None:
        self._tokenizer, self.prompt_ids = tokenizer, tokenizer.encode_prompt(prompt, limit, context=context)

    def read_turn(self, tokens: list[int], before: list[int]) -> Turn:
        text = self._tokenizer.decode(tokens, after=before)
        return Turn(text, {"role": "assistant", "content": text}, [])

    def result_message(self, index: int, content: str) -> dict[str, Any]:
        raise IndexError("a turn after a text prompt has no calls")

    def encode_observation(self, replies: Messages, room: int | None = None) -> list[int]:
        return self._tokenizer.encode_sequel(self._tokenizer.plain(replies[0]["content"]), room)


class _Chat:
    """A conversation whose observations the chat template writes.

    The template is shown an outline of the episode, with the true roles and tool names but stand-ins for earlier
    texts. So nothing that the model writes can make it fail, and it does not matter if it rewrites earlier turns.
    """

    def __init__(self, tokenizer: Tokenizer, chat: Messages, tools: Sequence[Message], context: int | None) -> None:
        self._tokenizer, self._tools, self._reader = tokenizer, tools, TurnReader.of(tokenizer)
        shown, offered = self._as_shown(chat)
        self.prompt_ids = tokenizer.encode_prompt(shown, tools=offered, context=context)
        self._outline = list(chat)
        self._opened: ReasoningTags | None = None
        if chat[-1]["role"] == "assistant":  # the model finishes a message that the prompt began
            self._outline.pop()
            whole = tokenizer.render(shown, offered)
            earlier = tokenizer.template.probe(shown[:-1], offered or tokenizer.tools)
            self._opened = self._reader.scanner.scan(whole[common_length(whole, earlier) :], None).unclosed
        self._tokens: list[int] = []  # of the last turn
        self._calls: list[ToolCall] = []
        self._earlier_calls = 0

    def read_turn(self, tokens: list[int], before: list[int]) -> Turn:
        if self._tokens:
            replies = [self.result_message(at, ".") for at in range(len(self._calls))]
            self._outline += [self._stand_in("."), *self._tokenizer.plain(replies or [dict(QUESTION)])]
            self._opened = None
        opened = self._opened or self._reader.scanner.opened_by(self._tokenizer.decode(before[-64:], special=True))
        turn = self._reader.read(self._tokenizer, tokens, before, self._tools, opened)
        self._earlier_calls += len(self._calls)
        self._tokens, self._calls = tokens, turn.calls
        if self._reader.needs_ids:
            readable = (at for at, call in enumerate(turn.calls) if call.error is None)
            for at, entry in zip(readable, turn.message.get("tool_calls", ()), strict=True):
                entry["id"] = call_id(self._earlier_calls + at)
        return turn

    def result_message(self, index: int, content: str) -> dict[str, Any]:
        message = {"role": "tool", "name": self._calls[index].name or "unknown", "content": content}
        return message | {"tool_call_id": call_id(self._earlier_calls + index)} if self._reader.needs_ids else message

    def encode_observation(self, replies: Messages, room: int | None = None) -> list[int]:
        tokenizer, turn = self._tokenizer, self._stand_in(_HERE)
        text = tokenizer.render(*self._as_shown([*self._outline, turn, *tokenizer.plain(replies)]))
        if _HERE not in text:
            raise Refused(f"{tokenizer.template.name} leaves out the assistant's earlier turns")
        text = text.rpartition(_HERE)[2]
        if "tool_calls" not in turn:
            ids = tokenizer.encode_sequel(text, room)
        elif (closing := tokenizer.template.learn(_closing_length, self._reader)) is not None:
            ids = tokenizer.encode_sequel(text[closing:], room)
        else:
            ids = tokenizer.encode_sequel(text, room)
            ids = ids[next((at for at, token in enumerate(ids) if token in tokenizer.stop_ids), 0) :]
        return ids[self._already_written(ids) :]

    def _already_written(self, ids: list[int]) -> int:
        """How many of the tokens that the template writes after a turn the model has written itself."""
        tokenizer, last = self._tokenizer, self._tokens[-1]
        if last not in tokenizer.stop_ids:  # a stop string or the turn's limit ended it
            return max(
                count for count in range(min(len(ids), 32) + 1) if not count or self._tokens[-count:] == ids[:count]
            )
        controls, markup = set(tokenizer.controls.ids.values()), []
        for at, token in enumerate(ids):
            if token == last:
                return at + 1
            if token in controls:
                markup.append(at)
            elif tokenizer.decode([token], special=True).strip():
                break
        # The model chose another end token. That stands for the template's, unless this one opens the next turn.
        closers = tokenizer.template.learn(_turn_closers)
        first = tokenizer.decode([ids[markup[0]]], special=True) if markup else None
        return markup[0] + 1 if first and any(closer.startswith(first) for closer in closers) else 0

    def _stand_in(self, text: str) -> Message:
        """A turn with the last turn's calls, in which `text` is the last thing that the model writes."""
        if not (self._calls and self._reader.writes_calls and self._reader.shows_results):
            return {"role": "assistant", "content": text}
        calls = [
            call_entry(self._tokenizer.plain(call.name or "unknown"), {"x": text})
            | {"id": call_id(self._earlier_calls + at)}
            for at, call in enumerate(self._calls)
        ]
        several = self._tokenizer.template.learn(_takes_several_calls)
        return {"role": "assistant", "content": "", "tool_calls": calls if several else calls[:1]}

    def _as_shown(self, chat: Messages) -> tuple[Messages, Tools]:
        """The messages and tools for the template. What it cannot show is spelled out in the messages' text."""
        if not self._tools or self._reader.shows_tools:
            return chat if self._reader.writes_calls or not self._tools else with_calls_as_text(chat), self._tools
        if self._reader.shows_results:
            return [*spelled_out(chat[:1], self._tools), *chat[1:]], None
        return spelled_out(chat, self._tools), None


def _closing_length(template: ChatTemplate, reader: TurnReader) -> int | None:
    return reader.closing_length(_HERE)


def _takes_several_calls(template: ChatTemplate) -> bool:
    return bool(template.probe([QUESTION, {**CALLING, "tool_calls": [*CALLING["tool_calls"]] * 2}]))


def _turn_closers(template: ChatTemplate) -> tuple[str, ...]:
    """What follows an answer, at the end of a chat and inside one. Empty if only the next turn ends it, as in GLM."""
    chats = [QUESTION, ANSWER], [QUESTION, ANSWER, QUESTION]
    last, inside = (template.probe(chat).rpartition(ANSWER["content"])[2].strip() for chat in chats)
    return (last, inside) if last else ()
