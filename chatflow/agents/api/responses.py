"""OpenAI's Responses API, with the responses that one episode has stored."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from chatflow.agents.api import history, images, limits, parameters
from chatflow.agents.api.exchange import MODEL, Exchange, arguments_text
from chatflow.agents.api.fields import Fields, Json, shown
from chatflow.agents.api.parameters import Parameters, Unsupported
from chatflow.agents.api.response_events import response_events
from chatflow.agents.chat import ChatReply, ChatRequest, Message
from chatflow.data.images import text_of
from chatflow.envs.content import Content

ROLES = ("system", "developer", "user", "assistant")
TEXT_FIELDS = dict.fromkeys(("input_text", "output_text", "reasoning_text", "summary_text", "text"), "text") | {
    "refusal": "refusal"
}
PARAMETERS = Parameters(
    read=(
        "model",
        "instructions",
        "input",
        "previous_response_id",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "max_output_tokens",
        "text",
        "include",
        "store",
        "metadata",
        "stream",
    ),
    ignored={
        "access_programs": dict,
        "client_metadata": dict,
        "max_tool_calls": int,  # It counts only the calls of hosted tools.
        "prompt_cache_key": str,
        "prompt_cache_options": dict,
        "prompt_cache_retention": str,
        "safety_identifier": str,
        "service_tier": str,
        "storage_routing": dict,
        "stream_options": dict,
        "user": str,
    },
    effort={"reasoning": dict},
    unsupported={
        "background": Unsupported("a response is sampled while its request waits", (False,)),
        "context_management": Unsupported(parameters.NOT_SHORTENED, ([],)),
        "conversation": Unsupported("the endpoint keeps no conversations, so use `previous_response_id`"),
        "frequency_penalty": Unsupported(parameters.UNCHANGED, (0,)),
        "presence_penalty": Unsupported(parameters.UNCHANGED, (0,)),
        "image": Unsupported(parameters.ONLY_TEXT, ({},)),
        "moderation": Unsupported(parameters.NOT_HOSTED),
        "prompt": Unsupported("the endpoint keeps no prompt templates, so send the text as `instructions`"),
        "top_logprobs": Unsupported(parameters.NO_LOGPROBS, (0,)),
        "truncation": Unsupported(parameters.NOT_SHORTENED, ("disabled",)),
    },
)


class Stored(NamedTuple):
    """A response, and a message for each item of its conversation. Instructions are not carried over."""

    response: Json
    items: list[Message]


class Responses:
    """The reader of one episode's requests, with its stored responses. A request can refer to no other episode's."""

    def __init__(self) -> None:
        self.stored: dict[str, Stored] = {}
        self._outputs: dict[str, Message] = {}  # by the id of the output item

    def read(self, body: Fields) -> Exchange:
        warnings = PARAMETERS.check(body)
        if (text := body.child("text")).child("format").get("type", str) not in (None, "text"):
            text.refuse("format", parameters.UNCONSTRAINED)
        if "message.output_text.logprobs" in (body.get("include", list) or ()):
            body.refuse("include", parameters.NO_LOGPROBS)
        items = [*self._earlier_items(body), *self._input_items(body)]
        if not 1 <= len(items) <= limits.MAX_MESSAGES:
            body.fail("input", f"comes to {len(items):,} items, and must have from 1 to {limits.MAX_MESSAGES:,}.")
        instructions = body.get("instructions", str)
        system = [{"role": "system", "content": instructions}] if instructions else []
        request = ChatRequest(
            history.normalized([*system, *items], "input"),
            tuple(map(_tool, body.children("tools", limits.MAX_TOOLS))),
            body.positive("max_output_tokens"),
            may_call_tools=parameters.openai_may_call_tools(body),
            one_call=body.get("parallel_tool_calls", bool) is False,
        )
        echoed = {
            "model": body.get("model", str) or MODEL,
            "instructions": instructions,
            "previous_response_id": body.get("previous_response_id", str),
            "tools": body.get("tools", list) or [],
            "tool_choice": "auto" if request.may_call_tools else "none",
            "parallel_tool_calls": not request.one_call,
            "max_output_tokens": request.max_tokens,
            "store": body.get("store", bool) is not False,
            "metadata": body.get("metadata", dict) or {},
        }
        events = response_events if body.get("stream", bool) else None
        answer = partial(self._answer, echoed, items)
        return Exchange(request, answer, events, warnings)

    def _earlier_items(self, body: Fields) -> list[Message]:
        if (previous := body.get("previous_response_id", str)) is None:
            return []
        if previous not in self.stored:
            fault = f"is {shown(previous)}, and this episode has stored no such response."
            body.fail("previous_response_id", fault, "previous_response_not_found")
        return self.stored[previous].items

    def _input_items(self, body: Fields) -> list[Message]:
        if isinstance(text := body.values.get("input"), str):
            return [{"role": "user", "content": text}]
        return [self._item(item) for item in body.children("input", limits.MAX_MESSAGES)]

    def _item(self, item: Fields) -> Message:
        match item.get("type", str) or ("item_reference" if item.values.keys() <= {"id", "type"} else "message"):
            case "message":
                role = item.one_of("role", ROLES)
                if item.values.get("content") is None:
                    item.require("content", str)
                return {"role": role, "content": _content(item, "content", role)}
            case "reasoning":
                if reasoning := _content(item, "content", "assistant") or _content(item, "summary", "assistant"):
                    return history.assistant(reasoning=text_of(reasoning))
                return self._outputs.get(item.get("id", str) or "") or history.assistant()
            case "function_call":
                call_id, name = item.require("call_id", str), item.require("name", str)
                return history.assistant(calls=[history.tool_call(call_id, name, history.arguments_of(item))])
            case "function_call_output":
                return history.tool_result(item.require("call_id", str), _content(item, "output", "tool"))
            case "item_reference":
                if (item_id := item.require("id", str)) not in self._outputs:
                    item.fail("id", f"is {shown(item_id)}, and this episode has stored no such item.")
                return self._outputs[item_id]
        item.refuse("type", "an item must be a message, reasoning, a function call, its output or a reference")

    def _answer(self, echoed: Json, items: list[Message], replies: Sequence[ChatReply]) -> Json:
        (reply,) = replies
        outputs = list(_output_items(reply))
        cut_off = reply.finish_reason == "length"
        response: Json = echoed | {
            "id": f"resp_{reply.id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "incomplete" if cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "error": None,
            "output": [item for item, _ in outputs],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }
        if echoed["store"]:
            self._outputs |= {item["id"]: message for item, message in outputs}
            self.stored[response["id"]] = Stored(response, [*items, *(message for _, message in outputs)])
        return response


def _content(item: Fields, name: str, role: str) -> Content:
    return history.content_of(item.parts(name), _part, role)


def _part(part: Fields, role: str) -> Content:
    """Reads one part of an item's content."""
    if (kind := part.require("type", str)) == "input_image":
        images.require_input(part, role)
        if part.get("file_id", str):
            part.refuse("file_id", images.ONLY_INLINE)
        return images.at_url(part, "image_url")
    if kind not in TEXT_FIELDS:
        part.refuse("type", parameters.ONLY_TEXT)
    return part.require(TEXT_FIELDS[kind], str)


def _tool(tool: Fields) -> Message:
    if tool.require("type", str) != "function":
        tool.refuse("type", parameters.NOT_HOSTED)
    return history.tool(tool)


def _output_items(reply: ChatReply) -> Iterator[tuple[Json, Message]]:
    """Each item of the output, with the message that it stands for when a later request refers to it."""
    if reply.reasoning:
        content: list[Json] = [{"type": "reasoning_text", "text": reply.reasoning}]
        item: Json = {"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": content}
        yield item, history.assistant(reasoning=reply.reasoning)
    if reply.content or not reply.calls:
        content = [{"type": "output_text", "text": reply.content, "annotations": [], "logprobs": []}]
        status = "incomplete" if reply.finish_reason == "length" else "completed"
        item = {"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "status": status, "content": content}
        yield item, history.assistant(reply.content)
    for index, call in enumerate(reply.calls):
        item = {"type": "function_call", "id": f"fc_{reply.id}_{index}", "call_id": call.id, "status": "completed"}
        item |= {"name": call.name, "arguments": arguments_text(call)}
        yield item, history.assistant(calls=[history.tool_call(*call)])
