"""Finds the assistant's turns in a rendered chat.

Many templates write a turn differently once another follows it, so the chat's beginnings cannot be rendered and
compared. Instead the whole chat is rendered a second time, with an anchor after each message's text. A turn then
reaches from the end of the generation prompt to the end token, between the anchors of its neighbours.
"""

import bisect
import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import accumulate

from chatflow.data.values import JSON_CONTENT
from chatflow.records.errors import Refused
from chatflow.tokenization.template import ANSWER, CALLING, QUESTION, ChatTemplate, Message, Messages, function_of
from chatflow.tokenization.tokenizer import Tokenizer

_ANCHOR = re.compile("\ufdd1([0-9]+)\ufdd2")  # noncharacters, around the message's index
_PIECE = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|.", re.DOTALL)  # a tag, a word, or one other character
_TAIL = re.compile(r"\s*(?:</\w+>|/\w+)$")
_SPACE = re.compile(r"(?:\s|\\[nrt])*")  # also as a template writes it in JSON


@dataclass(frozen=True)
class Turn:
    """One message of the assistant, or a part of it, as a range of characters in the rendered chat."""

    index: int
    start: int
    end: int
    stops: bool
    """Whether it ends in a token that ends sampling."""


def find_turns(tokenizer: Tokenizer, messages: Messages, text: str, first: int) -> list[Turn]:
    """The assistant's turns from the message `first` on, in `text`, which is `messages` as rendered."""
    if any(JSON_CONTENT in message for message in messages):
        # An anchor fits only into text, so the turns are found with each result as its JSON text.
        as_text = [{key: value for key, value in each.items() if key != JSON_CONTENT} for each in messages]
        source = tokenizer.render_chat(as_text, None)
        return _found_again(find_turns(tokenizer, as_text, source, first), source, text)
    anchors = _in_place(_find_anchors(tokenizer, messages, text), messages)
    endings = tokenizer.template.learn(_Endings, tokenizer.stop_ids)
    # Where the text of each message begins, or else that of a later one.
    limits = [len(text)] * (len(messages) + 1)
    for index in reversed(range(len(messages))):
        size = len(messages[index]["content"].strip())
        limits[index] = anchors[index] - size if index in anchors else limits[index + 1]

    turns, headers, position = [], dict[str, str](), 0
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            position = max(position, anchors.get(index, 0))
            continue
        before = messages[index - 1]["role"] if index else ""
        if before not in headers:
            headers[before] = _header(tokenizer, messages[:index], endings)
        start = _after_header(text, position, headers[before])
        # Gemma 4 writes the text of a calling turn after the calls' results, which are not the model's to write.
        moved = index in anchors and anchors[index] > anchors.get(index + 1, len(text))
        said = start if moved else max(start, anchors.get(index, 0))
        position, stops = endings.find(text, said, max(said, limits[index + 1]), bool(message.get("tool_calls")))
        turns.append(Turn(index, start, position, stops))
        if moved:
            turns.append(Turn(index, limits[index], anchors[index], False))
            position = anchors[index]
    return [turn for turn in turns if turn.index >= first]


def _found_again(turns: list[Turn], source: str, target: str) -> list[Turn]:
    """The `turns` of `source` in `target`, which differs from it only between them."""
    found, shift, limit = [], len(target) - len(source), len(target)
    for turn in reversed(turns):
        said, start = source[turn.start : turn.end], turn.start + shift
        if start < 0 or not target.startswith(said, start, limit):
            start = target.rfind(said, 0, limit)
        if start < 0:
            raise Refused("the chat template rewrites a turn beside a tool's result that is no text; give it as text")
        found.append(replace(turn, start=start, end=start + len(said)))
        shift, limit = start - turn.start, start
    return found[::-1]


class _Endings:
    """The ways in which a template ends the assistant's turn."""

    def __init__(self, template: ChatTemplate, stop_ids: Collection[int]) -> None:
        hf = template.hf
        names = [hf.decode([index], clean_up_tokenization_spaces=False) for index in stop_ids if index < len(hf)]
        self.stop = re.compile("|".join(re.escape(name) for name in names if name.strip()) or "(?!)")
        last = template.probe([QUESTION, ANSWER]).rpartition(ANSWER["content"])[2]
        between = template.probe([QUESTION, ANSWER, QUESTION]).rpartition(ANSWER["content"])[2]
        between = between.partition(QUESTION["content"])[0]
        shared = last[: _after_header(last, 0, between)].strip()
        # gpt-oss closes the last answer with one token, and an earlier answer with another.
        self._closers = [shared] if shared else [*_PIECE.findall(last.strip())[:1], *_first_tag(between, last)]
        called = template.probe([QUESTION, CALLING]).rstrip()
        self._call_closers = [*self._closers, *_PIECE.findall(called)[-1:]]

    def find(self, text: str, said: int, limit: int, calls: bool) -> tuple[int, bool]:
        """The end of a turn whose text ends at `said`, and whether a stop token ends it."""
        if stop := self.stop.search(text, said, limit):
            return stop.end(), True
        if calls:  # which follow the text, and may each end alike
            ends = [at + len(each) for each in self._call_closers if (at := text.rfind(each, said, limit)) >= 0]
            return max(ends, default=limit), False
        ends = [at + len(each) for each in self._closers if (at := text.find(each, said, limit)) >= 0]
        return min(ends, default=said), False


def _first_tag(between: str, last: str) -> list[str]:
    """The tag that follows an earlier answer. If nothing follows the last answer, that tag is the next turn's."""
    return _PIECE.findall(between.strip())[:1] if last.strip() else []


def _anchored(messages: Messages, index: int) -> Message:
    """The anchor goes before the text's tail and its trailing white space, which a template may trim."""
    message, anchor = messages[index], f"\ufdd1{index}\ufdd2"
    if (content := message["content"]).strip() or message["role"] != "assistant":
        end = len(content.rstrip()) - len(_tail(message))
        return {**message, "content": content[:end] + anchor + content[end:]}
    # Templates ask whether a calling turn has text, so it gets none. But no end token need divide it from an
    # assistant's message just before it, and there the anchor goes into the name of its first call.
    if not message.get("tool_calls") or not index or messages[index - 1]["role"] != "assistant":
        return message
    call, *others = message["tool_calls"]
    function = function_of(call)
    named = {**function, "name": f"{anchor}{function.get('name')}"}
    return {**message, "tool_calls": [named if function is call else {**call, "function": named}, *others]}


def _in_place(anchors: dict[int, int], messages: Messages) -> dict[int, int]:
    """Leaves out each system message that the template moves, such as to the chat's start or its last question."""
    systems = [index for index in anchors if messages[index]["role"] in ("system", "developer")]
    turns = {index: at for index, at in anchors.items() if index not in systems}
    return turns | {
        system: anchors[system]
        for system in systems
        if all((index < system) == (at < anchors[system]) for index, at in turns.items())
    }


def _tail(message: Message) -> str:
    """A tag or switch that ends the message's text, such as `</tool_response>`, by which a template may go."""
    content = message["content"].strip()
    found = _TAIL.search(content, max(len(content) - 64, 1))
    return found[0] if found else ""


def _find_anchors(tokenizer: Tokenizer, messages: Messages, text: str, **options: bool) -> dict[int, int]:
    """Where in `text` the text of each message ends, by the message's index."""
    anchored = [_anchored(messages, index) for index in range(len(messages))]
    try:
        parts = _ANCHOR.split(tokenizer.render_chat(anchored, None, **options))
    except Refused:  # the template takes only certain texts
        return {}
    positions = list(accumulate(map(len, parts[:-1:2])))
    if (rendered := "".join(parts[::2])) != text:
        positions = _carried_over(positions, rendered, text)
    anchors: dict[int, int] = {}
    for index, position in zip(map(int, parts[1::2]), positions, strict=True):
        if index >= len(messages) or (index in anchors and not messages[index]["content"].strip()):
            continue  # a call's name may come again with its result
        tail = _tail(messages[index])
        forms = (tail, json.dumps(tail)[1:-1])
        anchors[index] = position + next((len(form) for form in forms if text.startswith(form, position)), 0)
    return anchors


def _carried_over(positions: list[int], source: str, target: str) -> list[int]:
    """Maps positions into a slightly different text, for a template that looks at how a message ends."""
    # The texts are compared tag by tag, since comparing their characters would take quadratic time.
    old, new = (re.findall(r"<[^<>\s]+>|[^<]+|<", text) for text in (source, target))
    old_at, new_at = ([0, *accumulate(map(len, pieces))] for pieces in (old, new))
    changes = SequenceMatcher(None, old, new).get_opcodes()
    ends, moved = [old_at[change[2]] for change in changes], []
    for position in positions:
        _, a, b, c, d = changes[bisect.bisect_left(ends, position)]
        offset = position - old_at[a]
        same = len(os.path.commonprefix([source[old_at[a] : position], target[new_at[c] : new_at[d]]]))  # noqa: RUF071
        moved.append(new_at[c] + offset if same == offset else max(new_at[d] - (old_at[b] - position), new_at[c]))
    return moved


def _header(tokenizer: Tokenizer, history: Messages, endings: _Endings) -> str:
    """What the template writes between the last of these messages and the model's first sampled token."""
    after_assistant = bool(history) and history[-1]["role"] == "assistant"
    chat = [*history[:-1], ANSWER] if after_assistant else history
    try:
        text = tokenizer.render_chat(chat, None, add_generation_prompt=True)
    except Refused:  # such as a system message alone, before the assistant's greeting
        return "" if history == [QUESTION] else _header(tokenizer, [QUESTION], endings)
    header = text[max(_find_anchors(tokenizer, chat, text, add_generation_prompt=True).values(), default=0) :]
    return header[endings.find(header, 0, len(header), calls=False)[0] :] if after_assistant else header


def _after_header(text: str, position: int, header: str) -> int:
    """Skips as much of `header` as `text` has at `position`. A turn without reasoning lacks a header's `<think>`."""
    if header.strip():
        # The message before may end in white space, which is not the same in every message.
        position, header = _after_space(text, position), header[_after_space(header, 0) :]
    for piece in _PIECE.findall(header):
        if not text.startswith(piece, position):
            break
        position += len(piece)
    return position


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position
