"""Keeps a trained turn's calls and reasoning in an example, where the chat template would silently drop them."""

from chatflow.data.messages import REASONING_FIELDS
from chatflow.tokenization.template import ANSWER, CALL, CALLING, QUESTION, ChatTemplate, Message, Messages

THINK, END_THINK = "<think>", "</think>"
HIDDEN_END_THINK = "<\ufdd3/think>"
"""Stands for `END_THINK` while a template that would cut the text there renders it."""

_THOUGHT = "THOUGHT"


def drops_calls(template: ChatTemplate, with_text: bool, count: int = 1) -> bool:
    """Whether the template renders a turn that has `count` tool calls, and leaves any out."""
    rendered = template.probe([QUESTION, {**(ANSWER if with_text else CALLING), "tool_calls": [CALL] * count}])
    return bool(rendered) and rendered.count("CALLED") < count


def with_reasoning_kept(template: ChatTemplate, messages: Messages, first: int) -> Messages:
    """Returns `messages` with the reasoning of the last turn in a form that the template keeps.

    The last turn is all that follows the user's last message, from the message `first` on. The reasoning of earlier
    turns stays as it is: a template that drops it does so on purpose, and the model has never read any.
    """
    asked = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    start = max(first, asked)
    rest = [_kept(template, message) if message["role"] == "assistant" else message for message in messages[start:]]
    return [*messages[:start], *rest]


def reasoning_field(message: Message) -> str | None:
    return next((name for name in REASONING_FIELDS if isinstance(message.get(name), str) and message[name]), None)


def _kept(template: ChatTemplate, message: Message) -> Message:
    field, content = reasoning_field(message), message["content"]
    if field is None and END_THINK not in content:
        return message
    kept = template.learn(_kept_forms, bool(message.get("tool_calls")))
    if field is not None:
        if any(message.get(name) for name in kept if name != END_THINK):
            return message
        rest = {key: value for key, value in message.items() if key != field}
        if other := next((name for name in kept if name != END_THINK), None):
            return rest | {other: message[field]}
        if END_THINK in content or template.learn(_reads_reasoning):
            return message  # its variables, such as enable_thinking, have switched reasoning off
        message, content = rest, f"{THINK}\n{message[field].strip()}\n{END_THINK}\n\n{content}"
    return {**message, "content": content if END_THINK in kept else content.replace(END_THINK, HIDDEN_END_THINK)}


def _kept_forms(template: ChatTemplate, calls: bool) -> list[str]:
    """The fields in which the template keeps a last turn's reasoning. `END_THINK` stands for tags in its text."""
    turn = CALLING if calls else ANSWER
    forms = {name: {**turn, name: _THOUGHT} for name in REASONING_FIELDS}
    forms[END_THINK] = {**turn, "content": f"{THINK}\n{_THOUGHT}\n{END_THINK}\n\n{turn['content']}"}
    return [name for name, message in forms.items() if _THOUGHT in template.probe([QUESTION, message])]


def _reads_reasoning(template: ChatTemplate) -> bool:
    """Whether the template keeps a field of reasoning when it is given no variables."""
    return bool(template.variables) and bool(set(_kept_forms(ChatTemplate(template.hf), False)) - {END_THINK})
