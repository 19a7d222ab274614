"""Reads tools' schemas and tool calls into the form that OpenAI and TRL share."""

import json
import re
from typing import Any

from chatflow.data.values import BadRow, Message, parsed, shown, without_nulls

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_SCHEMA_TEXT = re.compile(r"""\s*\[?\s*\{\s*["'](type|function|name|description|parameters)["']\s*:""")


def tool_schemas(value: Any, column: str, wrap: bool) -> list[dict[str, Any]] | None:
    """The tools that a column describes. None if it holds something else, such as a list of names for a reward.

    `wrap` puts a bare function's schema inside `{"type": "function", "function": ...}`.
    """
    tools = parsed(value)
    if isinstance(tools, str) and _SCHEMA_TEXT.match(tools):
        raise BadRow(f'"{column}" starts as JSON does, but is not valid JSON: {shown(tools)}; correct it')
    if tools is value and isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
        listed = tools  # as a template gets them, whatever their keys
    else:
        listed = [parsed(tool) for tool in (tools if isinstance(tools, list) else [tools])]
        if not all(map(is_tool_schema, listed)):
            return None
    if wrap:
        return [{"type": "function", "function": tool} if _is_bare(tool) else tool for tool in listed]
    return listed


def is_tool_schema(tool: Any) -> bool:
    return isinstance(tool, dict) and (isinstance(tool.get("function"), dict) or "name" in tool or "type" in tool)


def _is_bare(tool: dict[str, Any]) -> bool:
    return "name" in tool and "function" not in tool


def tool_calls(value: Any, what: str) -> list[dict[str, Any]]:
    """The checked calls in `value`, which is one call, a list of them, or the JSON text of either."""
    calls = parsed(value)
    listed = calls if isinstance(calls, list) else [calls]
    return [_tool_call(parsed(call), f"call {number} in {what}") for number, call in enumerate(listed, 1)]


def _tool_call(given: Any, what: str) -> dict[str, Any]:
    call = without_nulls(given) if isinstance(given, dict) else {}
    if "function" not in call:
        outside = {key: call.pop(key) for key in ("id", "type") if key in call}
        call = outside | {"type": "function", "function": call}
    function = parsed(call["function"])
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise BadRow(f'{what} needs a function\'s "name" and "arguments", but is {shown(given)}')
    function = without_nulls(function)
    if "arguments" not in function:
        function["arguments"] = next((function.pop(key) for key in _ARGUMENT_KEYS if key in function), {})
    arguments = function["arguments"]
    if isinstance(arguments, str):
        arguments = _from_json(arguments.strip() or "{}")
    if not isinstance(arguments, dict):
        raise BadRow(
            f'{what} needs an object, or its JSON text, as its "arguments", but has {shown(function["arguments"])}'
        )
    return call | {"function": function}


def calling_turn(value: Any, what: str) -> Message:
    """The `content` and `tool_calls` of ShareGPT's `function_call` turn.

    Its text is the JSON of one call or of a list of calls, which may be within `<tool_call>` tags. A thought before
    them stays in the content, as it does in the assistant's other turns.
    """
    said = ""
    if isinstance(value, str):
        said, value = _said_and_called(value)
    if not value or not isinstance(value, list | dict):
        raise BadRow(f'{what} is a function_call, so it needs JSON such as {{"name": "f", "arguments": {{}}}}')
    return {"content": said.strip(), "tool_calls": tool_calls(value, what)}


def _said_and_called(text: str) -> tuple[str, Any]:
    if (calls := _from_json(text)) is not None:
        return "", calls
    thinks = "</think>" in text and "<tool_call>" not in text.partition("</think>")[0].partition("<think>")[0]
    thought, end, rest = text.partition("</think>") if thinks else ("", "", text)
    if (calls := _from_json(rest)) is not None:
        return thought + end, calls
    said, *blocks = rest.split("<tool_call>")
    calls = []
    for block in blocks:
        inside, _, after = block.rpartition("</tool_call>")
        found = _from_json(inside)
        calls += found if isinstance(found, list) else [found or inside or block]
        if after.strip():
            said += after
    return thought + end + said, calls


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
