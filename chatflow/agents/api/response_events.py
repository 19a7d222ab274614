"""Streams a finished response of OpenAI's Responses API as its events."""

from collections.abc import Iterator

from chatflow.agents.api.exchange import named_event
from chatflow.agents.api.fields import Json


def response_events(response: Json) -> Iterator[str]:
    for number, (kind, fields) in enumerate(_events(response)):
        yield named_event({"type": f"response.{kind}", "sequence_number": number, **fields})


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        is_call = item["type"] == "function_call"
        empty: Json = {"arguments": ""} if is_call else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        if is_call:
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
        else:
            (part,) = item["content"]
            place["content_index"] = 0
            logprobs: Json = {"logprobs": []} if part["type"] == "output_text" else {}
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", place | logprobs | {"delta": part["text"]}
            yield f"{part['type']}.done", place | logprobs | {"text": part["text"]}
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}
