"""Brings the messages of an agent's request into a form that any chat template can write."""

from collections.abc import Sequence

from chatflow.agents.chat import Message
from chatflow.data.messages import REASONING_FIELDS
from chatflow.envs.content import joined
from chatflow.envs.turns import call_entry, call_id
from chatflow.tokenization.template import ANSWER, QUESTION, ChatTemplate

_SYSTEM = {"role": "system", "content": "INSTRUCTED"}


def with_numbered_calls(messages: Sequence[Message], reasoning_key: str | None) -> list[Message]:
    """The messages with their calls numbered in order, and with each result named after its call.

    Some clients make up random ids, which would otherwise reach the tokens of a template that writes ids.
    """
    count, numbered = 0, list[Message]()
    unanswered: list[tuple[str | None, Message]] = []  # the latest turn's calls, with the ids that the agent gave
    for message in messages:
        own = {"role": message["role"], "content": message["content"]}
        if message["role"] == "assistant":
            given = message.get("tool_calls") or ()
            calls = [
                call_entry(call["function"]["name"], call["function"]["arguments"]) | {"id": call_id(count + at)}
                for at, call in enumerate(given)
            ]
            count, unanswered = count + len(calls), list(zip((call.get("id") for call in given), calls, strict=True))
            if reasoning := message.get("reasoning_content"):
                own[reasoning_key or REASONING_FIELDS[0]] = reasoning
            if calls:
                own["tool_calls"] = calls
        elif message["role"] == "tool" and unanswered:
            ids = [given_id for given_id, _ in unanswered]
            _, call = unanswered.pop(ids.index(asked) if (asked := message.get("tool_call_id")) in ids else 0)
            own |= {"name": call["function"]["name"], "tool_call_id": call["id"]}
        numbered.append(own)
    return numbered


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """The result of `with_numbered_calls`, with each turn's results in the order of its calls.

    Most templates write no ids, so only the order tells the model which result is which. An agent that runs its tools
    at once may list them as they ended.
    """
    ordered: list[Message] = []
    results: list[Message] = []
    for message in [*messages, None]:
        if message and message["role"] == "tool":
            results.append(message)
            continue
        ordered += sorted(results, key=lambda result: result.get("tool_call_id", "~"))
        ordered += [message] if message else []
        results = []
    return ordered


def fit_roles(template: ChatTemplate, messages: Sequence[Message], begins_chat: bool) -> list[Message]:
    """The messages in roles that the template takes. They follow a turn of the model unless they begin the chat.

    A system message that it would reject or drop becomes a part of the user's message beside it. Where roles must
    alternate, a user's message becomes a part of the user's message or the tool's result before it.
    """
    takes_first, takes_later = template.learn(_takes_system), template.learn(_takes_later_system)
    alternates = template.learn(_needs_alternating_roles)
    result: list[Message] = []
    last_became_user = False  # whether the last of `result` holds a system message that became the user's
    for message in messages:
        is_leading = begins_chat and all(each["role"] == "system" for each in result[-1:]) and len(result) < 2
        became_user = message["role"] == "system" and not (takes_first if is_leading else takes_later)
        message = message | {"role": "user"} if became_user else message
        follows_result = alternates and message["role"] == "user" and any(m["role"] == "tool" for m in result[-1:])
        role = "tool" if follows_result else message["role"]
        merges = (
            follows_result
            or (role == "system" and is_leading)
            or (role == "user" and (became_user or last_became_user or alternates))
        )
        if merges and result and result[-1]["role"] == role:
            result[-1] = result[-1] | {"content": joined([result[-1]["content"], "\n\n", message["content"]])}
        else:
            result.append(message)
        last_became_user = became_user
    return result


def _takes_system(template: ChatTemplate) -> bool:
    return _SYSTEM["content"] in template.probe([_SYSTEM, QUESTION])


def _takes_later_system(template: ChatTemplate) -> bool:
    """Whether it writes a later system message where that stands. Some move it to the chat's beginning."""
    return _SYSTEM["content"] in template.probe([QUESTION, ANSWER, _SYSTEM, QUESTION]).partition(ANSWER["content"])[2]


def _needs_alternating_roles(template: ChatTemplate) -> bool:
    """Whether it rejects two messages of the user in a row."""
    return not template.probe([QUESTION, QUESTION])
