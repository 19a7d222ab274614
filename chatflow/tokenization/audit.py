"""Finds what a chat template silently does to a row: the parts that it drops, and the turns that it rewrites.

That takes many renderings, so only some rows are audited: for each of the `features`, the first row that has it.
"""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from chatflow.data.messages import REASONING_FIELDS
from chatflow.data.values import is_empty
from chatflow.records.errors import Refused
from chatflow.tokenization import image_marks
from chatflow.tokenization.examples import Chat, as_chat, build_chat, common_length, must_spell_tools
from chatflow.tokenization.repairs import END_THINK, reasoning_field
from chatflow.tokenization.template import Message, Messages, function_of, parsed_arguments
from chatflow.tokenization.tokenizer import Prompt, Tokenizer

# The fields that describe a message, as logs of chats have them, and are no part of what it says.
_METADATA = re.compile(
    r"role|name|type|content|refusal|weight|model|author|source|status|lang(uage)?|country|state|"
    r"(.*_)?(u?u?id|identifier|ip|date|time|timestamp|at)|created|(finish|stop)_reason"
)
# The fields that belong to the conversation in a message of any role, also as a list or an object.
_PARTS = ("tools", "functions", "function_calls", "tool_responses", "reasoning_details", "thinking_blocks")
_MOST_TURNS = 16  # of one chat, whose context is compared with the one that they would be sampled in


def features(tokenizer: Tokenizer, prompt: Prompt, completions: Sequence[Prompt]) -> set[Hashable]:
    """The kinds of message in a row, each with its place in the chat and the row's settings."""
    variables = tokenizer.template.variables
    settings = (bool(tokenizer.tools), *((key, value is False) for key, value in variables.items()))
    found: set[Hashable] = set()
    if tokenizer.image_layout:
        found.add(_spelled_placeholder(tokenizer, [prompt, *completions]))
        prompt, completions = _marked(prompt), list(map(_marked, completions))
    for completion in completions or [[]]:
        if isinstance(prompt, str) and (isinstance(completion, str) or not completion):
            found.add(("text", settings))
            continue
        opening = as_chat(prompt)
        after, asked_again = None, False
        for index, message in reversed(list(enumerate([*opening, *_as_answer(completion)]))):
            role, content = message["role"], message["content"]
            text = role == "assistant" and (bool(content), END_THINK in content)
            fields = len(message) > 2 and (frozenset(message), min(len(message.get("tool_calls") or ()), 2))
            place = after, asked_again, index == 0, index < len(opening)
            found.add((role, text, fields, image_marks.OPENING in content, *place, settings))
            after, asked_again = role, asked_again or role == "user"
    return found


def audit(tokenizer: Tokenizer, prompt: Prompt, completions: Sequence[Prompt]) -> Iterator[str]:
    """Warnings about a row, for which `tokenizer` has the tools and variables. Without completions it is a prompt."""
    template = tokenizer.template
    if token := _spelled_placeholder(tokenizer, [prompt, *completions]):
        yield f'{token} in a text is read as text. An image is a part {{"type": "image"}} of a message'
    prompt, completions = _marked(prompt), list(map(_marked, completions))
    if isinstance(prompt, str) and all(isinstance(completion, str) for completion in completions):
        for name, given in (("tools", tokenizer.tools), ("chat_template_kwargs", template.variables)):
            if given:
                yield f"{name} has no effect on a prompt that is text; give the prompt as a list of messages"
        return
    for name in template.variables:
        if name not in template.source:
            yield f'{template.name} has no variable "{name}", so that entry of chat_template_kwargs has no effect'
    if spell := must_spell_tools(tokenizer, completions):
        yield (
            f"{template.name} would drop the tool calls, so tools, calls and results are written into the messages' "
            "text, in <tool_call> and <tool_response> tags"
        )
    examples: Sequence[Prompt | None] = completions
    for completion in examples or [None]:
        for part in _dropped(tokenizer, as_chat(prompt), completion, spell):
            yield f"{template.name} drops {part}"
        for name in _ignored_fields(tokenizer, as_chat(prompt), completion, spell):
            yield f'{template.name} drops the field "{name}" of messages'
        if completion is not None:
            yield from _changes(tokenizer, prompt, completion, spell)


def _marked(prompt: Prompt) -> Prompt:
    return prompt if isinstance(prompt, str) else image_marks.marked(prompt)


def _spelled_placeholder(tokenizer: Tokenizer, texts: Sequence[Prompt]) -> str | None:
    found = tokenizer.image_layout and tokenizer.image_layout.spelled.search(str(texts))
    return found[0] if found else None


class _Sentinels:
    """Unique strings, one for each part of a chat. One that the rendered text lacks shows that its part is dropped."""

    def __init__(self) -> None:
        self.parts: dict[str, str] = {}

    def new(self, part: str) -> str:
        self.parts[sentinel := f"zq{len(self.parts)}qz"] = part
        return sentinel

    def tool(self, tool: Message) -> Message:
        function = function_of(tool)
        changed = {**function, "name": f"{function.get('name')}{self.new('the list of tools')}"}
        return changed if function is tool else {**tool, "function": changed}

    def message(self, message: Message, trained: bool, earlier: bool) -> Message:
        """`earlier` turns come before the user's last message."""
        changed, role, content = dict(message), message["role"], message["content"]
        if role != "assistant":
            what = "tool results" if role == "tool" else f'messages with the role "{role}"'
            return changed | {"content": self.new(what) + content}
        # A model never reads its earlier reasoning, so a prompt loses nothing with it.
        reasoning = "the reasoning of " + ("earlier turns, which is therefore not trained" if earlier else "a turn")
        thought, tag, answer = content.rpartition(END_THINK)
        if trained and thought.strip().removeprefix("<think>"):
            thought += self.new(reasoning)
        if answer.strip():
            answer += self.new("the text of a turn that calls a tool" if message.get("tool_calls") else "an answer")
        changed["content"] = thought + tag + answer
        # Data for several templates has the same reasoning in several fields, and one of them is enough.
        shared: dict[str, str] = {}
        for name, value in message.items() if trained else ():
            if _METADATA.fullmatch(name) or name in _PARTS:
                continue
            if isinstance(value, str) and value.strip() and value.strip() not in thought:
                part = reasoning if name in REASONING_FIELDS else f'the field "{name}" of the assistant\'s messages'
                shared[value] = shared.get(value) or self.new(part)
                changed[name] = value + shared[value]
        if calls := message.get("tool_calls"):
            changed["tool_calls"] = [self._call(call, first=at == 0) for at, call in enumerate(calls)]
        return changed

    def _call(self, call: Message, first: bool) -> Message:
        function = function_of(call)
        sentinel = self.new("tool calls" if first else "all but the first of a turn's tool calls")
        try:
            changed: dict[str, Any] = {**function, "arguments": {**parsed_arguments(call), "sentinel": sentinel}}
        except (Refused, TypeError):  # arguments that are no object, in a template that writes them as they are
            changed = {**function, "name": f"{function.get('name')}{sentinel}"}
        return changed if function is call else {**call, "function": changed}


def _dropped(tokenizer: Tokenizer, prompt: Messages, completion: Prompt | None, spell: bool) -> list[str]:
    sentinels = _Sentinels()
    messages = [*prompt, *_as_answer(completion)]
    asked = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    changed = [
        sentinels.message(message, index >= len(prompt) and message.get("weight") != 0, index < asked)
        for index, message in enumerate(messages)
    ]
    tokenizer = tokenizer.with_tools([sentinels.tool(tool) for tool in tokenizer.tools or ()])
    try:
        text = _rendered(tokenizer, changed, completion, spell)
    except Refused:  # it rejects the sentinels, and not the row
        return []
    return list(dict.fromkeys(part for sentinel, part in sentinels.parts.items() if sentinel not in text))


def _ignored_fields(tokenizer: Tokenizer, prompt: Messages, completion: Prompt | None, spell: bool) -> Iterator[str]:
    """Those of `_PARTS` that the messages have, and without which the template gives the same text."""
    messages = [*prompt, *_as_answer(completion)]
    for name in _PARTS:
        holders = [message for message in messages if not is_empty(message.get(name))]
        if name in ("reasoning_details", "thinking_blocks"):  # which servers send beside the reasoning as text
            holders = [message for message in holders if not reasoning_field(message)]
        if holders:
            without = [{key: value for key, value in message.items() if key != name} for message in messages]
            with suppress(Refused):
                if len({_rendered(tokenizer, chat, completion, spell) for chat in (messages, without)}) == 1:
                    yield name


def _as_answer(completion: Prompt | None) -> Messages:
    return [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion or []


def _rendered(tokenizer: Tokenizer, messages: Messages, completion: Prompt | None, spell: bool) -> str:
    """Renders a changed copy of a row's messages, in which the last stand for `completion`."""
    if completion is None:
        return tokenizer.render(messages)
    first = len(messages) - len(_as_answer(completion))
    rest = messages[-1]["content"] if isinstance(completion, str) else messages[first:]
    return build_chat(tokenizer, messages[:first], rest, spell).render()


def _changes(tokenizer: Tokenizer, prompt: Prompt, completion: Prompt, spell: bool) -> Iterator[str]:
    """Says where an example is not what the template alone gives, or not what sampling would give."""
    chat, name = build_chat(tokenizer, prompt, completion, spell), tokenizer.template.name
    text = chat.text()
    as_given = replace(chat, messages=[*as_chat(prompt), *_as_answer(completion)])
    if not spell and not chat.begun and text != as_given.text():
        yield f"{name} would drop the reasoning of the last turn; it is kept, and trained"
    trained = [] if chat.begun else chat.trained()
    for index in dict.fromkeys([*trained[: _MOST_TURNS // 2], *trained[-_MOST_TURNS // 2 :]]):
        if difference := _context_difference(chat, index, text):
            yield f"{name} {difference}"


def _context_difference(chat: Chat, index: int, text: str) -> str | None:
    history = replace(chat, messages=chat.messages[:index])
    if not index or history.messages[-1]["role"] == "assistant":  # no prompt leads to such a turn
        return None
    try:
        before, context = history.text(), history.text(add_generation_prompt=True)
    except Refused:
        return None
    if text.startswith(context.rstrip()):
        return None
    if (shared := common_length(context, text)) < common_length(context, before):
        return (
            "rewrites earlier messages once later ones follow. Each turn is trained in the whole chat, as the template "
            "renders it; to train a turn in the context that it would be sampled in, give it a row of its own"
        )
    ending = context[max(common_length(context, before), context.rfind("<", 0, shared + 1)) :]
    return f"ends a prompt with {ending!r} for sampling, and some trained turns do not begin so; they stay as rendered"


def spells_control_token(tokenizer: Tokenizer, chats: Sequence[Prompt]) -> str | None:
    """The first control token that the text of these messages spells."""
    find, layout = tokenizer.controls.pattern.finditer, tokenizer.image_layout
    as_text = layout.reserved.values() if layout else ()
    for chat in chats:
        messages: Sequence[Mapping[str, Any]] = image_marks.marked(as_chat(chat)) if layout else as_chat(chat)
        for message in messages:
            for found in find(message["content"] if len(message) == 2 else str(message)):
                if found[0] not in as_text:
                    return found[0]
    return None
