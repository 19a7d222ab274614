"""A model's chat template, together with the variables that a run or a row gives it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, TypeVar

from chatflow.data.images import ImageRef, image_part
from chatflow.data.values import JSON_CONTENT
from chatflow.records.errors import Refused
from chatflow.tokenization.image_marks import are_text, has_marks, marked, render_marks

Message = Mapping[str, Any]
Messages = Sequence[Message]
Tools = Sequence[Mapping[str, Any]] | None
T = TypeVar("T")
VISION_FAMILY_NAMES = "SmolVLM, Qwen2.5-VL, Qwen3-VL, Qwen3.5 or Gemma 3"
"""How messages name the families of `image_layouts.LAYOUTS`."""

# `apply_chat_template` takes these for its own arguments, so they never reach the template as variables.
_RESERVED = frozenset(
    "conversation messages chat_template add_generation_prompt continue_final_message tokenize "  # noqa: SIM905
    "padding truncation max_length return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs".split()
)

_NOW = re.compile(r"""\bstrftime_now\(\s*(["'])(.*?)\1\s*\)""")

# The parts of made-up chats, which show what a template does. Mistral's wants a call id of nine characters.
QUESTION: Message = {"role": "user", "content": "ASKED"}
ANSWER: Message = {"role": "assistant", "content": "ANSWERED"}
CALL: Message = {"type": "function", "id": "123456789", "function": {"name": "CALLED", "arguments": {"x": 17}}}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT: Message = {"role": "tool", "name": "CALLED", "tool_call_id": "123456789", "content": "RETURNED"}
IMAGE: Message = image_part(ImageRef.of_size(64, 64))
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
TOOL: Message = {"type": "function", "function": {"name": "f", "description": "DESCRIBED", "parameters": _PARAMETERS}}


class ChatTemplate:
    """The chat template of the transformers tokenizer `hf`. What it rejects raises `Refused`."""

    def __init__(
        self,
        hf: Any,
        variables: Mapping[str, Any] | None = None,
        date: str | None = None,
        image_token: str | None = None,
    ) -> None:
        """`date`, as in 2026-03-01, is the template's today. `image_token` is what it writes for an image."""
        self.hf, self.variables, self.date, self._image_token = hf, dict(variables or {}), date, image_token
        check_variables(self.variables, "chat_template_kwargs")
        self._arguments = dict(self.variables)
        self._tools: Tools = self._arguments.pop("tools", None)
        self._learned: dict[Any, Any] = {}
        self._variant = lru_cache(maxsize=64)(self._new_variant)

    @property
    def name(self) -> str:
        return f"the chat template of {self.hf.name_or_path}"

    @property
    def source(self) -> str:
        """The template's text. Some tokenizers have several, by name."""
        found = self.hf.chat_template or ""
        return found if isinstance(found, str) else "\n".join(found.values())

    @property
    def writes_date(self) -> bool:
        return "strftime_now" in self.source

    def with_variables(self, variables: Mapping[str, Any] | None) -> "ChatTemplate":
        """This template with further variables, which win over its own."""
        return self._variant(json.dumps(variables, default=str)) if variables else self

    def _new_variant(self, variables: str) -> "ChatTemplate":
        return ChatTemplate(self.hf, self.variables | json.loads(variables), self.date, self._image_token)

    def render(self, messages: Messages, tools: Tools = None, **options: bool) -> str:
        """`options` are `add_generation_prompt` or `continue_final_message`. Each image becomes its mark."""
        if not self.hf.chat_template:
            raise Refused(
                f"the prompt is a list of messages, but {self.hf.name_or_path} has no chat template; "
                "use a chat model, or prompts that are text"
            )
        if are_text(messages) or not has_marks(messages := marked(messages)):
            return self._render(messages, tools, options)
        if self._image_token is None:
            raise Refused(
                f"a message has an image, and {self.hf.name_or_path} reads none here; remove the image, or use "
                f"{VISION_FAMILY_NAMES} as a policy"
            )
        return render_marks(partial(self._render, options=options), messages, tools or self._tools, self._image_token)

    def _render(self, messages: Messages, tools: Tools, options: Mapping[str, bool]) -> str:
        if any(message.get("tool_calls") for message in messages):
            forms = self.learn(_argument_forms)
            messages = [_with_arguments_as(forms, message) for message in messages]
        if any(JSON_CONTENT in message for message in messages):
            messages = [self._with_result(message) if JSON_CONTENT in message else message for message in messages]
        if self.learn(_needs_parts):
            messages = [_with_parts(message) for message in messages]
        return self._apply(messages, tools, options)

    def render_as_given(self, messages: Messages, tools: Tools = None, **options: bool) -> str:
        """Like `render`, but changes the messages' form only if the template rejects them as they are."""
        with suppress(Refused):
            return self._apply(messages, tools, options)
        return self.render(messages, tools, **options)

    def probe(self, messages: Messages, tools: Tools = None, **options: bool) -> str:
        """Renders a made-up chat. One that the template rejects gives no text."""
        with suppress(Refused):
            return self.render(messages, tools, **options)
        return ""

    def learn(self, question: Callable[..., T], *arguments: Any) -> T:
        """Caches `question(self, *arguments)`, a function that finds out something about this template."""
        if (key := (question, *arguments)) not in self._learned:
            self._learned[key] = question(self, *arguments)
        answer: T = self._learned[key]
        return answer

    def _with_result(self, message: Message) -> Message:
        """A tool's result as the object or list that it was, or as JSON text if the template would not write that."""
        plain = {key: value for key, value in message.items() if key != JSON_CONTENT}
        try:
            value = json.loads(message["content"] or "[]")
        except ValueError:  # as when it has been truncated
            return plain
        in_list = isinstance(value, list)
        in_object = isinstance(value[0] if in_list and value else value, dict)
        is_written = (in_list or in_object) and self.learn(_writes_result, in_list, in_object)
        return plain | {"content": value} if is_written else plain

    def _apply(self, messages: Messages, tools: Tools, options: Mapping[str, bool]) -> str:
        chat, offered = [dict(message) for message in messages], list(tools or self._tools or ()) or None
        try:
            source = self.learn(_dated, self.hf.get_chat_template(None, offered)) if self.date else None
            arguments = {"tools": offered, "chat_template": source, "tokenize": False, **options, **self._arguments}
            return str(self.hf.apply_chat_template(chat, **arguments))
        except Exception as error:  # a template is a program, and may raise anything
            raise Refused(f"{self.name} rejects it: {error}") from None


def check_variables(variables: Mapping[str, Any], key: str) -> None:
    if reserved := _RESERVED.intersection(variables):
        raise Refused(f'{key}: "{min(reserved)}" is an argument that chatflow sets, and no variable; remove it')


def function_of(call: Message) -> Message:
    """The `name` and `arguments` of a tool call, or the `name` and `parameters` of a tool, which may be nested."""
    nested = call.get("function")
    return nested if isinstance(nested, Mapping) else call


def parsed_arguments(call: Message) -> Any:
    """A call's arguments as an object. OpenAI's format gives them as JSON text."""
    arguments = function_of(call).get("arguments", {})
    try:
        return json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise Refused(f"the arguments of the call of {function_of(call).get('name')} are not JSON: {error}") from None


def _dated(template: ChatTemplate, source: str) -> str:
    """The template's text with the date written in. transformers lets no function stand in for `strftime_now`."""
    day = datetime.fromisoformat(str(template.date))
    return _NOW.sub(lambda call: json.dumps(day.strftime(call[2])), source)


def _needs_parts(template: ChatTemplate) -> bool:
    """Whether the template shows a message's text only if it is a list of parts, as some vision models' do."""
    shown = []
    for question in (QUESTION, _with_parts(QUESTION)):
        with suppress(Refused):
            shown += [question] if QUESTION["content"] in template._apply([question], None, {}) else []
    return bool(shown) and QUESTION not in shown


def _writes_result(template: ChatTemplate, in_list: bool, in_object: bool) -> bool:
    """Whether the template shows a tool's result that is within an object, a list, or a list of objects."""
    value = {"x": RESULT["content"]} if in_object else RESULT["content"]
    return RESULT["content"] in template.probe(
        [QUESTION, CALLING, {**RESULT, "content": [value] if in_list else value}]
    )


def _with_parts(message: Message) -> Message:
    if not isinstance(message["content"], str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _argument_forms(template: ChatTemplate) -> tuple[type, ...]:
    """The forms of a call's arguments that the template writes correctly: an object, JSON text, or both."""
    rendered: dict[type, str] = {}
    for arguments in ({"x": 17}, '{"x": 17}'):
        with suppress(Refused):
            calling = {**CALLING, "tool_calls": [_with_arguments(CALL, arguments)]}
            rendered[type(arguments)] = template._apply([QUESTION, calling], None, {})
    if len(set(rendered.values())) == 2:
        # Most such templates quote the text a second time. A few print an object in Python's notation.
        return (str,) if "{'x': 17}" in rendered[dict] else (dict,)
    return tuple(rendered) or (dict, str)


def _with_arguments_as(forms: tuple[type, ...], message: Message) -> Message:
    if len(forms) == 2 or not message.get("tool_calls"):
        return message

    def converted(call: Message) -> Message:
        given = function_of(call).get("arguments", {})
        if forms == (dict,):
            return _with_arguments(call, parsed_arguments(call))
        return call if isinstance(given, str) else _with_arguments(call, json.dumps(given, ensure_ascii=False))

    return {**message, "tool_calls": [converted(call) for call in message["tool_calls"]]}


def _with_arguments(call: Message, arguments: Any) -> Message:
    function = function_of(call)
    changed = {**function, "arguments": arguments}
    return changed if function is call else {**call, "function": changed}
