"""Builds the messages and tools of a `ChatRequest`, in the one form that all APIs share."""

import re
from collections.abc import Callable, Iterable, Sequence

from chatflow.agents.api import limits
from chatflow.agents.api.fields import Fields, Json, parse_object
from chatflow.agents.chat import BadRequest, Message
from chatflow.envs.content import Content, joined

# Claude Code puts this line in its system prompt, with a value that changes in every request.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)


def content_of(parts: Iterable[Fields], read: Callable[[Fields, str], Content], role: str) -> Content:
    """Joins a message's adjacent texts. An assistant's are pieces of one sample, so nothing goes between them."""
    return joined((read(part, role) for part in parts), "" if role == "assistant" else "\n")


def assistant(content: Content = "", reasoning: str = "", calls: Sequence[Json] = ()) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(calls)
    return message


def tool_call(call_id: str, name: str, arguments: Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def arguments_of(call: Fields) -> Json:
    """A call's arguments. OpenAI's APIs have them as JSON text, but some clients send an object or an empty text."""
    if isinstance(arguments := call.values.get("arguments"), dict):
        return arguments
    text = (call.get("arguments", str) or "").strip()
    return {} if text in ("", "null") else parse_object(text, call.place_of("arguments"))


def tool_result(call_id: str, content: Content) -> Message:
    return {"role": "tool", "content": content, "tool_call_id": call_id}


def tool(function: Fields, schema_field: str = "parameters") -> Message:
    if not (name := function.require("name", str)):
        function.fail("name", "must not be empty.")
    description = function.get("description", str) or ""
    schema = function.get(schema_field, dict) or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def normalized(messages: Iterable[Message], param: str) -> list[Message]:
    """Renames `developer`, drops the billing line, and joins the pieces of an assistant's turn. Changes no input."""
    history: list[Message] = []
    for message in messages:
        if message["role"] in ("system", "developer"):
            content, dropped = BILLING_LINE.subn("", message["content"])
            if content or not dropped:
                history.append({"role": "system", "content": content})
        elif history and _are_one_turn(history[-1], message):
            first = history.pop()
            history.append(
                assistant(
                    first["content"] + message["content"],
                    first.get("reasoning_content", "") + message.get("reasoning_content", ""),
                    [*first.get("tool_calls", ()), *message.get("tool_calls", ())],
                )
            )
        else:
            history.append(message)
    if not history:
        raise BadRequest(f"`{param}` must hold at least one message.", param, "empty_array")
    if len(history) > limits.MAX_MESSAGES:
        fault = f"`{param}` comes to {len(history):,} messages, and the limit is {limits.MAX_MESSAGES:,}."
        raise BadRequest(fault, param, "array_above_max_length")
    return history


def _are_one_turn(first: Message, second: Message) -> bool:
    """Whether two messages are pieces of one turn, whose reasoning, text and calls a client may send apart.

    A turn has at most one reasoning, and then at most one text.
    """
    if not first["role"] == second["role"] == "assistant" or (first["content"] and second["content"]):
        return False
    return not ("reasoning_content" in second and (first["content"] or "reasoning_content" in first))
