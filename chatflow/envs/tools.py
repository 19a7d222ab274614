"""Describes Python functions to a model, and finds its calls of them in its text."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from chatflow.records.errors import Refused
from chatflow.tokenization.tokenizer import Messages, Tokenizer

# The wording of Hermes and Qwen, which is what a model is likeliest to have met.
_INSTRUCTIONS = """You may call functions. Their signatures are within <tools></tools> XML tags:
<tools>
{}
</tools>
For each call, return a JSON object within <tool_call></tool_call> XML tags:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>"""


def describe(tools: Sequence[Callable[..., Any]]) -> list[dict[str, Any]]:
    """Each function's JSON schema, from its type hints and docstring."""
    schemas: dict[str, dict[str, Any]] = {}
    for tool in tools:
        from transformers.utils import get_json_schema  # slow, and few environments have tools

        try:
            schemas[tool.__name__] = get_json_schema(tool)
        except Exception as error:  # of several kinds, for hints and docstrings
            raise Refused(
                f"the tool {getattr(tool, '__name__', tool)} cannot be described to the model: {error}. A tool is a "
                'function with type hints, whose docstring explains each argument under "Args:"'
            ) from None
    if len(schemas) < len(tools):
        raise Refused(f"two tools have the same name, among {', '.join(schemas)}; rename one")
    return list(schemas.values())


def find_calls(text: str) -> list[tuple[str, dict[str, Any]]]:
    """The name and arguments of each JSON object that has both, in any tags. Text in <think> is skipped."""
    text, calls, at = text.rpartition("</think>")[2].partition("<think>")[0], [], 0
    while (at := text.find("{", at)) >= 0:
        try:
            found, end = json.JSONDecoder(strict=False).raw_decode(text, at)
        except (ValueError, RecursionError):
            found = {}
        name, arguments = found.get("name"), found.get("arguments", found.get("parameters"))
        if isinstance(name, str) and isinstance(arguments, dict):
            calls.append((name, arguments))
            at = end
        else:
            at += 1
    return calls


def template_has_tools(tokenizer: Tokenizer) -> bool:
    """Whether the chat template shows tools and their results, and writes a call as `find_calls` reads it."""
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
    tool = {"type": "function", "function": {"name": "probe", "description": "DESCRIBED", "parameters": parameters}}
    call = {"type": "function", "id": "123456789", "function": {"name": "probe", "arguments": {"x": 17}}}
    question = {"role": "user", "content": "?"}
    try:
        called = tokenizer.render([question, {"role": "assistant", "content": "", "tool_calls": [call]}, question])
        result = {"role": "tool", "name": "probe", "content": "RETURNED"}
        answered = tokenizer.render([question, {"role": "assistant", "content": "!"}, result], [tool])
    except Refused:
        return False
    return ("probe", {"x": 17}) in find_calls(called) and "DESCRIBED" in answered and "RETURNED" in answered


def spelled_out(chat: Messages, schemas: Sequence[dict[str, Any]]) -> Messages:
    """Rewrites a chat for a template without tool support.

    The tools' schemas go before the first message's text, and their results become messages of the user.
    """
    plain: list[dict[str, Any]] = []
    for before, message in zip([None, *chat], chat, strict=False):
        if message["role"] != "tool":
            plain.append(dict(message))
            continue
        response = f"<tool_response>\n{message['content']}\n</tool_response>"
        if before and before["role"] == "tool":
            response = f"{plain.pop()['content']}\n{response}"
        plain.append({"role": "user", "content": response})
    signatures = "\n".join(json.dumps(schema, ensure_ascii=False) for schema in schemas)
    plain[0]["content"] = f"{_INSTRUCTIONS.format(signatures)}\n\n{plain[0]['content']}"
    return plain
