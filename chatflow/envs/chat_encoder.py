"""Encodes a chat in pieces, so that the model's turns between them keep their sampled ids."""

import uuid
from collections.abc import Sequence
from typing import NamedTuple

from chatflow.data.images import images_in
from chatflow.envs.result_images import with_result_images_shown
from chatflow.envs.scanner import ReasoningTags
from chatflow.envs.turns import Turn, TurnReader, call_entry, call_id
from chatflow.records.errors import Refused
from chatflow.tokenization.examples import common_length
from chatflow.tokenization.spelled_tools import spelled_out, with_calls_as_text
from chatflow.tokenization.template import ANSWER, CALLING, QUESTION, ChatTemplate, Message, Messages, Tools
from chatflow.tokenization.tokenizer import Tokenizer

_TURN_END = uuid.uuid4().hex  # marks the end of the model's turn in a rendered chat, and no text can guess it


class WrittenTurn(NamedTuple):
    """What the encoder needs of a turn that the model has sampled."""

    tokens: list[int]
    called: Sequence[str]
    """The name of the tool in each of its calls."""
    earlier_calls: int
    """How many calls the chat has before it, which numbers its own."""


class ChatEncoder:
    """An encoder for a chat that offers `tools`, by the chat template of `tokenizer`.

    To encode what follows a turn, the template is shown an outline of the chat: the true roles and tool names, with
    stand-ins for earlier texts. So nothing that the model writes can make the template fail, and it does not matter if
    the template rewrites earlier turns.
    """

    def __init__(self, tokenizer: Tokenizer, tools: Sequence[Message], spells_calls: bool = False) -> None:
        """With `spells_calls`, calls and results that the template would drop are spelled out even without tools."""
        self._tokenizer, self._tools, self._spells_calls = tokenizer, tools, spells_calls or bool(tools)
        self.reader = TurnReader.of(tokenizer)

    def encode_prompt(self, chat: Messages, context: int | None) -> list[int]:
        """The tokens of a chat's beginning. One that is far over the model's `context` raises `FarTooLong`."""
        shown, offered = self._as_shown(chat)
        return self._tokenizer.encode_prompt(shown, tools=offered, context=context)

    def open_reasoning(self, chat: Messages) -> ReasoningTags | None:
        """If the model is to finish the chat's last message, the tags of any reasoning that this leaves open."""
        if chat[-1]["role"] != "assistant":
            return None
        tokenizer, (shown, offered) = self._tokenizer, self._as_shown(chat)
        whole = tokenizer.render(shown, offered)
        earlier = tokenizer.template.probe(shown[:-1], offered or tokenizer.tools)
        return self.reader.scanner.scan(whole[common_length(whole, earlier) :], None).unclosed

    def read_turn(
        self, tokens: list[int], before: list[int], opened: ReasoningTags | None, may_call: bool = True
    ) -> Turn:
        """Reads the turn that follows the tokens `before`, inside the reasoning that they or `opened` have begun."""
        opened = opened or self.reader.scanner.opened_by(self._tokenizer, before)
        return self.reader.read(self._tokenizer, tokens, before, self._tools if may_call else (), opened)

    def encode_after(self, outline: Messages, turn: WrittenTurn, replies: Messages, room: int | None) -> list[int]:
        """The tokens between `turn`, which follows `outline`, and the next. Nothing in `replies` is a control token.

        They begin with whatever closes the turn and the model has not written. If they are far more than `room`,
        some may be missing.
        """
        tokenizer, stand_in = self._tokenizer, self.stand_in(turn, _TURN_END)
        text = tokenizer.render(*self._as_shown([*outline, stand_in, *tokenizer.plain(replies)]))
        if _TURN_END not in text:
            raise Refused(f"{tokenizer.template.name} leaves out the assistant's earlier turns")
        text, images = text.rpartition(_TURN_END)[2], list(images_in(replies))
        if "tool_calls" not in stand_in:
            ids = tokenizer.encode_sequel(text, room, images)
        elif (closing := tokenizer.template.learn(_closing_length, self.reader)) is not None:
            ids = tokenizer.encode_sequel(text[closing:], room, images)
        else:
            ids = tokenizer.encode_sequel(text, room, images)
            ids = ids[next((at for at, token in enumerate(ids) if token in tokenizer.stop_ids), 0) :]
        return ids[self._already_written(turn.tokens, ids) :]

    def stand_in(self, turn: WrittenTurn, text: str = ".") -> Message:
        """The message that replaces a turn in an outline. It has the turn's calls, and `text` is its last text."""
        if not (turn.called and self.reader.writes_calls and self.reader.shows_results):
            return {"role": "assistant", "content": text}
        calls = [
            call_entry(self._tokenizer.plain(name or "unknown"), {"x": text}) | {"id": call_id(turn.earlier_calls + at)}
            for at, name in enumerate(turn.called)
        ]
        several = self._tokenizer.template.learn(_takes_several_calls)
        return {"role": "assistant", "content": "", "tool_calls": calls if several else calls[:1]}

    def _already_written(self, turn: list[int], ids: list[int]) -> int:
        """How many of the `ids` that the template writes after a turn the model has written itself."""
        tokenizer, last = self._tokenizer, turn[-1]
        if last not in tokenizer.stop_ids:  # a stop string or the turn's limit ended it
            return max(count for count in range(min(len(ids), 32) + 1) if not count or turn[-count:] == ids[:count])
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

    def _as_shown(self, chat: Messages) -> tuple[Messages, Tools]:
        """The messages and tools for the template. What it cannot show is spelled out in the messages' text."""
        if self.reader.shows_results:
            chat = with_result_images_shown(self._tokenizer.template, chat)
        if not self._spells_calls or self.reader.shows_tools:
            return chat if self.reader.writes_calls or not self._spells_calls else with_calls_as_text(chat), self._tools
        if self.reader.shows_results:
            return [*spelled_out(chat[:1], self._tools), *chat[1:]], None
        return spelled_out(chat, self._tools), None


def _closing_length(template: ChatTemplate, reader: TurnReader) -> int | None:
    return reader.closing_length(_TURN_END)


def _takes_several_calls(template: ChatTemplate) -> bool:
    return bool(template.probe([QUESTION, {**CALLING, "tool_calls": [*CALLING["tool_calls"]] * 2}]))


def _turn_closers(template: ChatTemplate) -> tuple[str, ...]:
    """What follows an answer, at the end of a chat and inside one. Empty if only the next turn ends it, as in GLM."""
    chats = [QUESTION, ANSWER], [QUESTION, ANSWER, QUESTION]
    last, inside = (template.probe(chat).rpartition(ANSWER["content"])[2].strip() for chat in chats)
    return (last, inside) if last else ()
