"""OpenAI's chat completions API."""

import json
import time
from collections.abc import Iterator, Sequence
from functools import partial

from chatflow.agents.api import history, images, limits, parameters
from chatflow.agents.api.exchange import MODEL, Exchange, arguments_text
from chatflow.agents.api.fields import Fields, Json
from chatflow.agents.api.parameters import Parameters, Unsupported
from chatflow.agents.chat import ChatReply, ChatRequest, Message
from chatflow.envs.content import Content

ROLES = ("system", "developer", "user", "assistant", "tool")
OLD_FUNCTIONS = "OpenAI has deprecated this form, so use `tools` and `tool_calls`"
PARAMETERS = Parameters(
    read=(
        "model",
        "messages",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "max_tokens",
        "max_completion_tokens",
        "stop",
        "n",
        "stream",
        "stream_options",
    ),
    ignored={
        "metadata": dict,
        "prediction": dict,
        "prompt_cache_key": str,
        "prompt_cache_options": dict,
        "prompt_cache_retention": str,
        "safety_identifier": str,
        "service_tier": str,
        "store": bool,
        "user": str,
    },
    effort={"reasoning_effort": str, "verbosity": str},
    unsupported={
        "audio": Unsupported(parameters.ONLY_TEXT),
        "modalities": Unsupported(parameters.ONLY_TEXT, (["text"], [])),
        "frequency_penalty": Unsupported(parameters.UNCHANGED, (0,)),
        "presence_penalty": Unsupported(parameters.UNCHANGED, (0,)),
        "logit_bias": Unsupported(parameters.UNCHANGED, ({},)),
        "logprobs": Unsupported(parameters.NO_LOGPROBS, (False,)),
        "top_logprobs": Unsupported(parameters.NO_LOGPROBS, (0,)),
        "response_format": Unsupported(parameters.UNCONSTRAINED, ({"type": "text"},)),
        "functions": Unsupported(OLD_FUNCTIONS, ([],)),
        "function_call": Unsupported(OLD_FUNCTIONS, ("none", "auto")),
        "moderation": Unsupported(parameters.NOT_HOSTED),
        "web_search_options": Unsupported(parameters.NOT_HOSTED),
        # Agents that were written for vLLM's or SGLang's server send these.
        "min_p": Unsupported(parameters.UNCHANGED, (0,)),
        "repetition_penalty": Unsupported(parameters.UNCHANGED, (1,)),
        "chat_template_kwargs": Unsupported("set data.chat_template_kwargs in the run's config", ({},)),
    },
)


def read(body: Fields) -> Exchange:
    warnings = PARAMETERS.check(body)
    messages = [_message(message) for message in body.children("messages", limits.MAX_MESSAGES)]
    lengths = [body.positive("max_completion_tokens"), body.positive("max_tokens")]
    request = ChatRequest(
        history.normalized(messages, "messages"),
        tuple(history.tool(_function_of(tool)) for tool in body.children("tools", limits.MAX_TOOLS)),
        min(filter(None, lengths), default=None),
        parameters.stop_strings(body, "stop"),
        parameters.openai_may_call_tools(body),
        one_call=body.get("parallel_tool_calls", bool) is False,
    )
    with_usage = bool(body.child("stream_options").get("include_usage", bool))
    return Exchange(
        request,
        partial(_completion, body.get("model", str) or MODEL),
        partial(_events, with_usage) if body.get("stream", bool) else None,
        warnings,
        choices=body.positive("n", limits.MAX_CHOICES) or 1,
    )


def _message(message: Fields) -> Message:
    role = message.one_of("role", ROLES)
    content = history.content_of(message.parts("content"), _part, role)
    if role == "tool":
        return history.tool_result(message.require("tool_call_id", str), content)
    if role != "assistant":
        if message.values.get("content") is None:
            message.require("content", str)
        return {"role": role, "content": content}
    for name, reason in (("function_call", OLD_FUNCTIONS), ("audio", parameters.ONLY_TEXT)):
        if message.values.get(name):
            message.refuse(name, reason)
    calls = []
    for call in message.children("tool_calls"):
        function = _function_of(call)
        name = function.require("name", str)
        calls.append(history.tool_call(call.require("id", str), name, history.arguments_of(function)))
    reasoning = message.get("reasoning_content", str) or message.get("reasoning", str) or ""
    return history.assistant(content or message.get("refusal", str) or "", reasoning, calls)


def _part(part: Fields, role: str) -> Content:
    """Reads one part of a message's content."""
    if (kind := part.require("type", str)) == "image_url":
        images.require_input(part, role)
        is_bare = type(part.values.get(kind)) is str  # as some clients send it, and as vLLM's server takes it
        return images.at_url(part, kind) if is_bare else images.at_url(part.child(kind), "url")
    if kind not in ("text", "refusal"):
        part.refuse("type", parameters.ONLY_TEXT)
    return part.require(kind, str)


def _function_of(tool_or_call: Fields) -> Fields:
    if tool_or_call.get("type", str) not in (None, "function"):
        tool_or_call.refuse("type", "the endpoint has only function tools")
    return tool_or_call.child("function")


def _completion(model: str, replies: Sequence[ChatReply]) -> Json:
    prompt, completion = replies[0].prompt_tokens, sum(reply.completion_tokens for reply in replies)
    return {
        "id": f"chatcmpl-{replies[0].id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [
            {"index": index, "message": _reply(reply), "logprobs": None, "finish_reason": reply.finish_reason}
            for index, reply in enumerate(replies)
        ],
        "usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion},
    }


def _reply(reply: ChatReply) -> Json:
    message: Json = {"role": "assistant", "content": (reply.content or None) if reply.calls else reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_text(call)}}
            for call in reply.calls
        ]
    return message


def _events(with_usage: bool, completion: Json) -> Iterator[str]:
    head = {name: completion[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}

    def chunk(**fields: object) -> str:
        return f"data: {json.dumps(head | fields)}\n\n"

    for choice in completion["choices"]:
        message = choice["message"]
        deltas: list[Json] = [{"role": "assistant", "content": None if message["content"] is None else ""}]
        deltas += [{name: message[name]} for name in ("reasoning_content", "content") if message.get(name)]
        if calls := message.get("tool_calls"):
            # All calls go in one chunk, because some clients join the arguments of successive chunks.
            deltas.append({"tool_calls": [{"index": index, **call} for index, call in enumerate(calls)]})
        for delta in deltas:
            yield chunk(choices=[{"index": choice["index"], "delta": delta, "finish_reason": None}])
        yield chunk(choices=[{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}])
    if with_usage:
        yield chunk(choices=[], usage=completion["usage"])
    yield "data: [DONE]\n\n"
