"""Reads the messages of TRL, ShareGPT and OpenAI into one form: a `role`, a `content`, and any other fields.

The content is text, or a list of parts if some are images.
"""

import json
from typing import Any

from chatflow.data.image_values import IMAGE_PARTS
from chatflow.data.images import ImageRef, ImageSlot, image_part
from chatflow.data.tool_use import calling_turn, tool_calls
from chatflow.data.values import JSON_CONTENT, BadRow, Message, Messages, Warn, is_empty, parsed, shown, without_nulls

MEDIA = frozenset(
    f"{kind}{ending}"
    for kind in ("image", "video", "audio")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths")
)
"""The names of the columns, and of the fields in messages, that hold images, video or audio."""

MAX_MESSAGES = 20_000  # in one column of a row
_ROLES = frozenset(("system", "developer", "user", "assistant", "tool"))
_SPEAKERS = {
    **{role: role for role in (*_ROLES, "function_call", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "tool_call": "function_call",
}
_MEDIA_PARTS = MEDIA | {"input_image", "input_video", "input_audio", "file", "input_file"}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class UnreadImage(BadRow):
    """A message has an image's part as the data gave it. The dataset takes a row's images out, and reads it again."""


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def as_chat(prompt: str | Messages) -> Messages:
    return [user(prompt)] if isinstance(prompt, str) else prompt


def as_answer(answer: str | Messages) -> Messages:
    return [assistant(answer)] if isinstance(answer, str) else answer


def first_answer(messages: Messages) -> int | None:
    """The index of the assistant's first message that follows another message."""
    return next((index for index in range(1, len(messages)) if messages[index]["role"] == "assistant"), None)


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(value.get(key), str) for key in ("role", "from"))


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def read_messages(value: Any, column: str, warn: Warn) -> Messages:
    """The messages in `value`, which is a list of them, a single one, or the JSON text of either."""
    if type(value) is not list or not value:
        value = _listed(value, column)
    if len(value) > MAX_MESSAGES:
        raise BadRow(f'"{column}" has {len(value):,} messages, over the limit of {MAX_MESSAGES:,}; split or remove it')
    messages: Messages = []
    for message in value:
        if not (
            type(message) is dict
            and len(message) == 2
            and type(message.get("content")) is str
            and type(role := message.get("role")) is str
            and role in _ROLES
        ):
            message = _message(parsed(message) if type(message) is str else message, column, messages, warn)
        messages.append(message)
    return messages


def _listed(given: Any, column: str) -> list[Any]:
    value = parsed(given)
    if is_message(value):
        return [value]
    # The datasets library's `Sequence` turns a list of objects into an object of lists.
    by_field = isinstance(value, dict) and isinstance(value.get("role") or value.get("from"), list)
    if by_field and len({len(each) if isinstance(each, list) else None for each in value.values()}) == 1:
        value = [dict(zip(value, fields, strict=True)) for fields in zip(*value.values(), strict=True)]
    if not isinstance(value, list) or not value:
        form = "a list of messages" if isinstance(given, str) else "text in quotes or a list of messages"
        raise BadRow(f'"{column}" must be {form}, but is {shown(given)}')
    return value


def _message(given: Any, column: str, before: Messages, warn: Warn) -> Message:
    is_turn = type(given) is dict and len(given) == 2 and type(given.get("value")) is str
    if is_turn and given.get("from") in ("human", "gpt", "system"):  # ShareGPT's usual message, for speed
        return {"role": _SPEAKERS[given["from"]], "content": given["value"]}
    what = f'message {len(before) + 1} of "{column}"'
    if not is_message(given):
        raise BadRow(f'{what} needs "role" and "content", but is {shown(given)}')
    # Arrow gives every message every key, and templates test whether a key is present.
    message = without_nulls(given)
    if "role" not in message:
        if message["from"].strip().lower() not in _SPEAKERS:
            warn(f'"{column}" has a speaker other than human, gpt, system and the like, whose turns are not trained')
        message = {"role": message.pop("from")} | message
    if "content" not in message and "value" in message:
        message = {"content" if key == "value" else key: field for key, field in message.items()}
    if not isinstance(speaker := message["role"], str):
        raise BadRow(f'{what} needs text as its "role", but has {shown(speaker)}')
    if media := [key for key in message if key in MEDIA and not is_empty(message[key])]:
        if media[0].startswith("image"):
            raise BadRow(
                f'{what} holds "{media[0]}", which is not read; move the images to the row\'s column "images", or '
                'into the content as {"type": "image", "image": ...}'
            )
        raise _media_in(what, media[0])

    message["role"] = _SPEAKERS.get(speaker.strip().lower(), speaker)
    if "function_call" in message and is_empty(message.get("tool_calls")):
        message["tool_calls"] = message.pop("function_call")
    # Some templates take a message with this key for a call, even if it lists none.
    if "tool_calls" in message and is_empty(parsed(message["tool_calls"])):
        del message["tool_calls"]
        message.setdefault("content", "")
    if "tool_calls" in message:
        message["tool_calls"] = tool_calls(message["tool_calls"], what)
    if message["role"] == "function_call":
        message |= {"role": "assistant"} | (
            {} if "tool_calls" in message else calling_turn(message.get("content"), what)
        )
    if message["role"] == "tool" and speaker != "tool":
        _complete_observation(message, before)
    elif message["role"] == "tool" and _is_structured(content := message.get("content")):
        message |= {"content": "" if content == [] else _as_json(content), JSON_CONTENT: True}
    if message["role"] == "assistant":
        _move_reasoning(message)
        _set_weight(message, column, warn)
    message["content"] = _content(message, what)
    return message


def _move_reasoning(message: Message) -> None:
    """Mistral's and Anthropic's messages hold their reasoning among the parts of their content."""
    if not isinstance(parts := message.get("content"), list):
        return
    thoughts = [_thought_of(part) for part in parts]
    if any(thought is not None for thought in thoughts):
        message["content"] = [part for part, thought in zip(parts, thoughts, strict=True) if thought is None]
        message["reasoning_content"] = "".join(filter(None, thoughts))


def _thought_of(part: Any) -> str | None:
    if not isinstance(part, dict) or part.get("type") not in (*REASONING_FIELDS, "reasoning_text"):
        return None
    thought = next((part[key] for key in (*REASONING_FIELDS, "text") if part.get(key) is not None), None)
    if isinstance(thought, list) and _is_parts(thought):
        return "".join(_text_of(each) or "" for each in thought)
    return thought if isinstance(thought, str) else None


def _set_weight(message: Message, column: str, warn: Warn) -> None:
    """OpenAI leaves a turn out of the loss by a `weight` of 0, ms-swift by `loss`, and Axolotl by `train`."""
    if message.get("weight") == "0" or any(message.get(key) is False for key in ("loss", "train", "training")):
        message["weight"] = 0
    elif message.get("weight", 1) not in (0, 1, "1"):
        warn(f'"{column}" has a "weight" other than 0 and 1, whose turn is trained as if it were 1')


def _complete_observation(message: Message, before: Messages) -> None:
    """Gives ShareGPT's result of a call its text and the tool's name, which some templates write."""
    content = message.get("content")
    if isinstance(content, dict | list) and not _is_parts(content) and not any(map(_is_read_image, content)):
        message["content"] = _as_json(message["content"])
    calls = before[-1].get("tool_calls", []) if before else []
    if len(calls) == 1:
        message.setdefault("name", calls[0]["function"]["name"])


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _is_structured(result: Any) -> bool:
    """Whether a tool's result is data, such as a search's hits with their `text`, and no list of a message's parts."""
    if not isinstance(result, list):
        return isinstance(result, dict)
    parts = [without_nulls(each) for each in result if isinstance(each, dict)]
    if any(str(part.get("type")) in _MEDIA_PARTS for part in parts):
        return False
    is_text = (len(part) == 1 or str(part.get("type")).endswith(("text", "refusal")) for part in parts)
    return not (_is_parts(result) and all(is_text))


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and all(_text_of(part) is not None for part in content)


def _text_of(part: Any) -> str | None:
    text = part.get("refusal" if part.get("type") == "refusal" else "text") if isinstance(part, dict) else None
    return text if isinstance(text, str) else None


def _is_read_image(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("image"), ImageSlot | ImageRef)


def _content(message: Message, what: str) -> str | list[dict[str, Any]]:
    content = message.get("content")
    if content is None:
        content = message.get("refusal")
    if content is None and (
        message["role"] == "tool" or any(key in message for key in ("tool_calls", *REASONING_FIELDS))
    ):
        return ""
    if isinstance(content, list):
        for part in content:
            keys = [str(part.get("type")), *without_nulls(part)] if isinstance(part, dict) else []
            if (media := [key for key in keys if key in _MEDIA_PARTS]) and not _is_read_image(part):
                if media[0] in IMAGE_PARTS:
                    raise UnreadImage(f'{what} holds "{media[0]}", but this column is read without images; remove it')
                raise _media_in(what, media[0])
        if any(map(_is_read_image, content)):
            return _with_images(content, message["role"], what)
        if not content or _is_parts(content):
            return "".join(_text_of(part) or "" for part in content)
    if not isinstance(content, str):
        raise BadRow(f'{what} needs text as its "content", but has {shown(content)}')
    return content


def _with_images(content: list[Any], role: str, what: str) -> list[dict[str, Any]]:
    if role == "assistant":
        raise BadRow(f"{what} is the assistant's and has an image, which a model cannot write; give it to the user")
    if odd := [part for part in content if not _is_read_image(part) and _text_of(part) is None]:
        raise BadRow(f"{what} needs parts that are text or images, but has {shown(odd[0])}")
    return [
        image_part(part["image"]) if _is_read_image(part) else {"type": "text", "text": _text_of(part)}
        for part in content
    ]


def _media_in(what: str, kind: str) -> BadRow:
    return BadRow(
        f'{what} holds "{kind}", but chatflow trains on text and images only; remove that from the message, or the row'
    )
