"""Anthropic's messages API."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

from chatflow.agents.api import history, images, limits, parameters
from chatflow.agents.api.exchange import MODEL, Exchange, named_event
from chatflow.agents.api.fields import Fields, Json
from chatflow.agents.api.parameters import Parameters, Unsupported
from chatflow.agents.chat import ChatReply, ChatRequest, Message
from chatflow.envs.content import Content

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
PARAMETERS = Parameters(
    read=(
        "model",
        "system",
        "messages",
        "tools",
        "tool_choice",
        "max_tokens",
        "stop_sequences",
        "stream",
        "context_management",
    ),
    ignored={
        "billing_policy": dict,
        "cache_control": dict,
        "diagnostics": dict,
        "inference_geo": str,
        "metadata": dict,
        "server_timeout_minutes": int,
        "service_tier": str,
        "speed": str,
    },
    effort={"thinking": dict, "output_config": dict},
    unsupported={
        "compaction": Unsupported(parameters.NOT_SHORTENED),
        "container": Unsupported(parameters.NOT_HOSTED),
        "fallbacks": Unsupported("the policy is the only model", ([],)),
        "mcp_servers": Unsupported(parameters.NOT_HOSTED, ([],)),
        "output_format": Unsupported(parameters.UNCONSTRAINED),
        "thread": Unsupported("the endpoint keeps no threads, so send the whole history"),
    },
)


def read(body: Fields) -> Exchange:
    warnings = PARAMETERS.check(body)
    if (output := body.child("output_config")).values.get("format") is not None:
        output.refuse("format", parameters.UNCONSTRAINED)
    for edit in body.child("context_management").children("edits"):
        if not (edit.require("type", str).startswith("clear_thinking") and _keeps_all(edit)):
            edit.refuse("type", parameters.NOT_SHORTENED)
    choice = body.child("tool_choice")
    if choice.values and choice.require("type", str) not in ("auto", "none"):
        choice.refuse("type", parameters.UNFORCED)
    request = ChatRequest(
        history.normalized(_messages(body), "messages"),
        tuple(map(_tool, body.children("tools", limits.MAX_TOOLS))),
        body.positive("max_tokens"),
        parameters.stop_strings(body, "stop_sequences"),
        choice.get("type", str) != "none",
        one_call=bool(choice.get("disable_parallel_tool_use", bool)),
    )
    return Exchange(
        request,
        partial(_answer, body.get("model", str) or MODEL),
        _events if body.get("stream", bool) else None,
        warnings,
    )


def _keeps_all(edit: Fields) -> bool:
    return edit.values.get("keep") in ("all", {"type": "all"})


def _messages(body: Fields) -> Iterator[Message]:
    if system := history.content_of(body.parts("system"), _part, "system"):
        yield {"role": "system", "content": system}
    if not (messages := body.children("messages", limits.MAX_MESSAGES)):
        body.fail("messages", "must hold at least one message.")
    # In this API successive messages of the assistant are one turn, such as a prefill and what was sampled after it.
    for role, run in groupby(messages, lambda message: message.one_of("role", ("user", "assistant", "system"))):
        if role == "assistant":
            yield _assistant([block for message in run for block in _blocks(message)])
        else:
            for message in run:
                yield from _inputs(role, _blocks(message))


def _blocks(message: Fields) -> list[Fields]:
    if message.values.get("content") is None:
        message.require("content", str)
    return message.parts("content")


def _inputs(role: str, blocks: list[Fields]) -> Iterator[Message]:
    """The messages for one of the user's or the system's. Each tool result in it becomes a message of its own."""
    if not blocks:
        yield {"role": role, "content": ""}
    for are_results, run in groupby(blocks, lambda block: block.values.get("type") == "tool_result"):
        if are_results:
            for result in run:
                content = history.content_of(result.parts("content"), _part, "tool")
                yield history.tool_result(result.require("tool_use_id", str), content)
        else:
            yield {"role": role, "content": history.content_of(run, _part, role)}


def _assistant(blocks: list[Fields]) -> Message:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match block.require("type", str):
            case "thinking":
                thoughts.append(block.require("thinking", str))
            case "redacted_thinking":
                pass  # Only the provider that encrypted it can read it.
            case "tool_use":
                arguments = block.get("input", dict) or {}
                calls.append(history.tool_call(block.require("id", str), block.require("name", str), arguments))
            case _:
                texts.append(block)
    return history.assistant(history.content_of(texts, _part, "assistant"), "".join(thoughts), calls)


def _part(block: Fields, role: str) -> Content:
    """Reads one block of a message's, a system prompt's or a tool result's content."""
    if (kind := block.require("type", str)) == "image":
        images.require_input(block, role)
        if (source := block.child("source")).require("type", str) != "base64":
            source.refuse("type", images.ONLY_INLINE)
        return images.in_field(source, "data", f"data:;base64,{source.require('data', str)}")
    if kind != "text":
        block.refuse("type", parameters.ONLY_TEXT)
    return block.require("text", str)


def _tool(tool: Fields) -> Message:
    if tool.get("type", str) not in (None, "custom"):
        tool.refuse("type", parameters.NOT_HOSTED)
    return history.tool(tool, "input_schema")


def _answer(model: str, replies: Sequence[ChatReply]) -> Json:
    (reply,) = replies
    blocks: list[Json] = []
    if reply.reasoning:
        # Clients echo a thinking block only if it has a signature.
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": reply.id})
    if reply.content or not reply.calls:
        blocks.append({"type": "text", "text": reply.content})
    blocks += [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in reply.calls]
    stop_string = None if reply.calls else reply.stop_string
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": blocks,
        "stop_reason": "stop_sequence" if stop_string else STOP_REASONS[reply.finish_reason],
        "stop_sequence": stop_string,
        "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
    }


def _events(message: Json) -> Iterator[str]:
    ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
    start: Json = message | dict.fromkeys(ending) | {"content": [], "usage": message["usage"] | {"output_tokens": 0}}
    yield named_event({"type": "message_start", "message": start})
    for index, block in enumerate(message["content"]):
        if block["type"] == "tool_use":
            empty = block | {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"], ensure_ascii=False)}]
        else:
            texts = [name for name in block if name != "type"]
            empty = block | dict.fromkeys(texts, "")
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in texts]
        yield named_event({"type": "content_block_start", "index": index, "content_block": empty})
        for delta in deltas:
            yield named_event({"type": "content_block_delta", "index": index, "delta": delta})
        yield named_event({"type": "content_block_stop", "index": index})
    yield named_event({"type": "message_delta", "delta": ending, "usage": message["usage"]})
    yield named_event({"type": "message_stop"})
