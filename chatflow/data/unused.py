"""Finds the columns that plainly belong to a row's conversation, but that the model would never read."""

from collections.abc import Iterator
from typing import Any

from chatflow.data.formats import CONVERSATIONS
from chatflow.data.images import text_of
from chatflow.data.messages import as_answer, as_chat, is_chat, read_messages
from chatflow.data.values import BadRow, DataRow, Messages, is_empty, parsed

_TO_TEMPLATE = "build the prompt from it with data.template"
_QUESTIONS = ("question", "query", "problem", "user_prompt", "user_message", "prompt_text")
_ADVICE = {
    **dict.fromkeys(_QUESTIONS, "make it the prompt with data.columns: {{prompt: {name}}}"),
    **dict.fromkeys(
        ("system_prompt", "system_message", "system_instruction", "sys_prompt", "developer_prompt"),
        f"{_TO_TEMPLATE} or, beside a conversation, set data.columns: {{{{system: {{name}}}}}}",
    ),
    "system": "make it the first of the messages, in the data or with data.template",
    **dict.fromkeys(("instruction", "instructions", "input", "context"), _TO_TEMPLATE),
    **dict.fromkeys(
        (*CONVERSATIONS, "conversation", "chat", "dialog", "dialogue", "context_messages"),
        "read it in the prompt's place with data.columns: {{messages: {name}, prompt: null}}",
    ),
    **dict.fromkeys(("history", "chat_history", "conversation_history"), "put its turns among the messages"),
    **dict.fromkeys(("output", "response"), "make it the answer with data.columns: {{completion: {name}}}"),
    **dict.fromkeys(
        ("reasoning", "reasoning_content", "reasoning_trace", "thinking", "thought", "thoughts"),
        'make it the "reasoning_content" of the assistant\'s message',
    ),
    **dict.fromkeys(("cot", "complex_cot", "chain_of_thought"), "put it into the assistant's message"),
    **dict.fromkeys(
        ("tool_calls", "function_call", "function_calls", "tool_results", "tool_responses", "observation"),
        "put it among the messages",
    ),
    **dict.fromkeys(("tools", "functions"), "give a list of JSON schemas, and a prompt that is a list of messages"),
    "chat_template_kwargs": "give a prompt that is a list of messages",
    **dict.fromkeys(("enable_thinking", "reasoning_effort"), 'move it into the column "chat_template_kwargs"'),
    **dict.fromkeys(("preferred_output", "non_preferred_output"), 'give "input" as an object with "messages"'),
    "completion": "end the conversation before it",
}
_KINDS = {kind.replace("_", ""): kind for kind in _ADVICE}

_OFTEN_DATA = ("input", "output", "response", "context", "instructions")  # such as a list of test cases
_OFTEN_QUOTED = ("instruction", "input", "context", *_QUESTIONS)
_SHORTEST_QUOTE = 16  # characters. A shorter text may be in the conversation by chance


def conversation_part(name: str) -> str | None:
    """The part of a conversation that a column's name stands for, such as "system_prompt" for `SystemPrompt`."""
    return _KINDS.get("".join(filter(str.isalnum, name.lower())))


def is_question(name: str) -> bool:
    """Whether a column is likely the prompt of a row that has no other. Beside a prompt it is ordinary data."""
    return conversation_part(name) in _QUESTIONS


def unused_warning(name: str, value: Any, row: DataRow) -> str | None:
    """The warning for the column `name`, which reading did not use. None if `row` says the same in other columns."""
    kind = conversation_part(name) or "messages"
    if is_empty(parsed(value)) or (kind == "reasoning" and value in ("on", "off")):  # Nemotron's label of a row
        return None
    if is_chat(parsed(value)):
        if _repeats_messages(value, row):
            return None
    elif isinstance(value, str):
        if _repeats_text(value.strip(), row, kind in _OFTEN_QUOTED):
            return None
    elif kind in _OFTEN_DATA:
        return None
    advice = _ADVICE[kind].format(name=name)
    return (
        f'the model does not see the column "{name}". If it should, {advice}. '
        f"If not, remove or rename it, as in data.columns: {{{name}: null}}"
    )


def _answers(row: DataRow) -> Iterator[Messages]:
    for name in ("completion", "chosen", "rejected"):
        if isinstance(answer := row.get(name), str) or is_chat(answer):
            yield as_answer(row[name])


def _repeats_messages(value: Any, row: DataRow) -> bool:
    try:
        messages = read_messages(value, "", lambda _: None)
    except BadRow:
        return False
    prompt = as_chat(row["prompt"])
    return any(messages in (answer, (prompt + answer)[: len(messages)]) for answer in ([], *_answers(row)))


def _repeats_text(text: str, row: DataRow, often_quoted: bool) -> bool:
    messages = [*as_chat(row["prompt"]), *(message for answer in _answers(row) for message in answer)]
    texts = [field for message in messages for field in message.values() if isinstance(field, str)]
    texts += [text_of(message["content"]) for message in messages if isinstance(message.get("content"), list)]
    if often_quoted or len(text) >= _SHORTEST_QUOTE:
        return any(text in each for each in texts)
    return any(text == each.strip() for each in texts)
