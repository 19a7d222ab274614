"""What the server needs of a request in any API: what to sample, and how to word the answer."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from chatflow.agents.api.fields import Json
from chatflow.agents.chat import ChatReply, ChatRequest, ReplyCall

MODEL = "policy"  # in the model list, and in the answer to a request that names no model


@dataclass(frozen=True)
class Exchange:
    """A request that has been read and checked."""

    request: ChatRequest
    answer: Callable[[Sequence[ChatReply]], Json]
    """Makes the API's answer from one reply for each choice."""
    events: Callable[[Json], Iterable[str]] | None
    """Turns that answer into server-sent events, if the request asks for a stream."""
    warnings: set[str]
    choices: int = 1

    def body(self, replies: Sequence[ChatReply]) -> bytes:
        answer = self.answer(replies)
        return ("".join(self.events(answer)) if self.events else json.dumps(answer)).encode()


def named_event(data: Json) -> str:
    return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"


def arguments_text(call: ReplyCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
