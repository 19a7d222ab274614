"""Writes tools, calls and results as the text of messages, for a chat template that knows nothing of them."""

import json
from typing import Any

from chatflow.data.images import images_in
from chatflow.tokenization.image_marks import marked, unmarked
from chatflow.tokenization.template import Message, Messages, Tools, function_of, parsed_arguments

# The wording of Hermes and Qwen, which is what a model is likeliest to have met.
_INSTRUCTIONS = """You may call functions. Their signatures are within <tools></tools> XML tags:
<tools>
{}
</tools>
For each call, return a JSON object within <tool_call></tool_call> XML tags:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>"""


def spelled_out(chat: Messages, tools: Tools) -> list[dict[str, Any]]:
    """Rewrites a chat for a template without tool support.

    The tools' schemas go before the first message's text, calls go after their message's text, and results become
    messages of the user.
    """
    if images := list(images_in(chat)):
        return unmarked(spelled_out(marked(chat), tools), images)
    plain: list[dict[str, Any]] = []
    for before, message in zip([None, *chat], chat, strict=False):
        if message["role"] != "tool":
            plain.append(_with_calls_as_text(message))
            continue
        response = f"<tool_response>\n{message['content']}\n</tool_response>"
        if before and before["role"] == "tool":
            response = f"{plain.pop()['content']}\n{response}"
        plain.append({"role": "user", "content": response})
    if tools:
        signatures = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        plain[0]["content"] = f"{_INSTRUCTIONS.format(signatures)}\n\n{plain[0]['content']}"
    return plain


def _with_calls_as_text(message: Message) -> dict[str, Any]:
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    if not message.get("tool_calls"):
        return rest
    parts = [message["content"]] if message.get("content") else []
    for call in message["tool_calls"]:
        written = {"name": function_of(call).get("name"), "arguments": parsed_arguments(call)}
        parts.append(f"<tool_call>\n{json.dumps(written, ensure_ascii=False)}\n</tool_call>")
    return rest | {"content": "\n".join(parts)}


def with_calls_as_text(messages: Messages) -> Messages:
    """Writes each message's tool calls into its text, and leaves tool results as they are."""
    return [spelled_out([message], None)[0] if message.get("tool_calls") else message for message in messages]
