"""The formats in which models write tool calls. To add one, write a reader and give it a row in `FORMATS`.

transformers parses responses too, but only for a tokenizer that ships a `response_template`, and it gives up a whole
turn for one broken call. `turns.py` uses it for the formats that are not read here.

Each reader's docstring shows the text that it reads, from the end of its format's `opener`.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from chatflow.envs.arguments import (
    parse_unquoted,
    read_json,
    read_literal,
    skip_comma,
    skip_space,
    storable,
    unexpected,
)

Parameters = Mapping[str, Mapping[str, Any]]
"""For each tool's name, the JSON schema of each of its arguments."""
_PREFIX = "(?:\uff5cDSML\uff5c ?|\\w{1,20}:)?"  # a namespace before an XML tag's name


class ToolCall(NamedTuple):
    """A call that was read from a model's turn."""

    name: str
    arguments: dict[str, Any]
    error: str | None = None
    """Why the call cannot be read, if it is broken."""


class Cursor:
    """A position in a model's turn, which a format's reader moves past a call. A broken call raises `ValueError`."""

    def __init__(self, text: str, at: int, parameters: Parameters) -> None:
        self.text, self.at, self._parameters = text, at, parameters
        self.name = ""
        """The name of the tool that is being called, once it has been read."""

    def skip(self, pattern: str) -> re.Match[str] | None:
        """Moves past `pattern`, and any space before it, if that comes next."""
        found = re.compile(pattern, re.DOTALL).match(self.text, skip_space(self.text, self.at))
        self.at = found.end() if found else self.at
        return found

    def expect(self, pattern: str, description: str) -> re.Match[str]:
        if found := self.skip(pattern):
            return found
        raise unexpected(self.text, self.at, description)

    def read(self, reader: Callable[[str, int], tuple[Any, int]]) -> Any:
        value, self.at = reader(self.text, skip_space(self.text, self.at))
        return value

    def value(self, opener: str, closer: str, following: str) -> str:
        """An argument's text, up to the first `closer` that comes before `following`. All three are patterns.

        `opener` begins an argument, and its first group is the name. Text that opens an argument of some tool, and
        does not close it, has run on into the next argument or call.
        """
        text = self.until(rf"{closer}(?=\s*(?:{following}))", f"{closer.replace(_PREFIX, '')} or the call's end")
        for opened in re.finditer(opener, re.split(closer, text)[-1]):
            if any(opened[1] in keys for keys in self._parameters.values()):
                raise ValueError(f"the end of the argument before {opened[1]} is missing")
        return text

    def until(self, pattern: str, description: str) -> str:
        """The text up to `pattern`, with all its space. Moves past both."""
        found = re.compile(pattern).search(self.text, self.at)
        if not found:
            raise ValueError(f"{description} is missing")
        text, self.at = self.text[self.at : found.start()], found.end()
        return text

    def parse_argument(self, key: str, text: str) -> Any:
        return parse_unquoted(text, self._parameters.get(self.name, {}).get(key, {}))

    def call(self, arguments: Any) -> ToolCall:
        if not isinstance(arguments, dict):
            raise ValueError("its arguments are not an object")
        return ToolCall(storable(self.name), storable(arguments))


@dataclass(frozen=True)
class CallFormat:
    """One way to write calls. Its texts are regular expressions."""

    evidence: str
    """What a chat template, or a tokenizer's added tokens, must hold for the model to have this format."""
    opener: str
    """How a call begins. What follows is a call, or else a broken one."""
    read: Callable[[Cursor], list[ToolCall]]
    """Reads on from the end of the opener."""
    closer: str
    """Where a broken call ends."""
    framing: str = "(?!)"
    """Markup around calls and messages, which is no part of the model's words."""


def json_call(cursor: Cursor, value: Any) -> ToolCall:
    """The call that a JSON value stands for."""
    value = value.get("function", value) if isinstance(value, dict) and "name" not in value else value
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError('it is not an object with "name" and "arguments"')
    cursor.name = value["name"]
    keys = [key for key in ("arguments", "parameters", "args") if key in value]
    if not keys and value.keys() - {"name", "id", "type"}:
        raise ValueError('its arguments are not under "arguments"')
    arguments = value[keys[0]] if keys else None
    if isinstance(arguments, str):  # as in OpenAI's API
        with suppress(ValueError):
            arguments = read_json(arguments.strip(), 0)[0]
    return cursor.call({} if arguments is None else arguments)


def _json_objects(cursor: Cursor) -> list[ToolCall]:
    """{"name": "f", "arguments": {"x": 1}}, or a list of those"""
    value = cursor.read(read_json)
    return [json_call(cursor, each) for each in (value if value and isinstance(value, list) else [value])]


def _name_then(header: str, cursor: Cursor, reader: Callable[[str, int], tuple[Any, int]]) -> list[ToolCall]:
    """A header with the tool's name as its group, and then all arguments as one object."""
    cursor.name = cursor.expect(header, "the tool's name, and then its arguments")[1]
    return [cursor.call(cursor.read(reader))]


def _mistral(cursor: Cursor) -> list[ToolCall]:
    """f[ARGS]{"x": 1}, or in older models a list of JSON objects"""
    if cursor.skip(r"(?=[\[{])"):
        return _json_objects(cursor)
    return _name_then(r"([^\s\[{]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?", cursor, read_json)


def _deepseek(cursor: Cursor) -> list[ToolCall]:
    """f<tool_sep>{"x": 1}, or in older models function<tool_sep>f and the arguments in a code fence"""
    separator = "<\uff5ctool\u2581sep\uff5c>"
    fenced = cursor.skip(rf"function{separator}(?!\s*\{{)")
    calls = _name_then(r"([^\s`]+)\s*```(?:json)?" if fenced else rf"([^\s<]+){separator}", cursor, read_json)
    cursor.skip("```")
    return calls


def _harmony(cursor: Cursor) -> list[ToolCall]:
    """functions.f<|channel|>commentary json<|message|>{"x": 1}, where the channel may have come first"""
    header = r"(?:functions\.)?([^\s<]+)(?:<\|channel\|>|<\|constrain\|>|[\w ]){0,80}<\|message\|>"
    return _name_then(header, cursor, read_json)


def _qwen_xml(cursor: Cursor) -> list[ToolCall]:
    """f><parameter=x>1</parameter></function>, with each value on lines of its own"""
    cursor.name, arguments = cursor.expect(r"([^\s<>]+)>", "the tool's name")[1], {}
    while not cursor.skip("</function>"):
        tag = r"<parameter=([^\n<>]+)>"
        key = cursor.expect(tag, "<parameter=NAME> or </function>")[1]
        text = cursor.value(tag, "</parameter>", "<parameter=|</function>")
        arguments[key] = cursor.parse_argument(key, text.removeprefix("\n").removesuffix("\n"))
    return [cursor.call(arguments)]


def _glm_xml(cursor: Cursor) -> list[ToolCall]:
    """f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>"""
    cursor.name, arguments = cursor.expect(r"([^\s<]+)(?=\s*(?:<|\Z))", "the tool's name")[1], {}
    while not cursor.skip("</tool_call>"):
        tag = r"<arg_key>([^<]+)</arg_key>\s*<arg_value>"
        key = cursor.expect(tag, "<arg_key> and <arg_value>")[1].strip()
        text = cursor.value(tag, "</arg_value>", "<arg_key>|</tool_call>")
        arguments[key] = cursor.parse_argument(key, text)
    return [cursor.call(arguments)]


def _invoke_xml(cursor: Cursor) -> list[ToolCall]:
    """name="f"><parameter name="x">1</parameter></invoke>, where DeepSeek also says whether a value is a string"""
    cursor.name, arguments = cursor.expect(r'name="([^"\n]+)">', 'name="NAME"')[1], {}
    while not cursor.skip(f"</{_PREFIX}invoke>"):
        tag = rf'<{_PREFIX}parameter name="([^"\n]+)"(?: string="(true|false)")?>'
        key, is_string = cursor.expect(tag, "a parameter, or the end of the call").groups()
        text = cursor.value(tag, f"</{_PREFIX}parameter>", f"<{_PREFIX}parameter |</{_PREFIX}invoke>")
        arguments[key] = (
            text if is_string == "true" else parse_unquoted(text, {}) if is_string else cursor.parse_argument(key, text)
        )
    return [cursor.call(arguments)]


def _pythonic(cursor: Cursor, escaped: bool = True) -> list[ToolCall]:
    """[f(x=1), g()], or one call on each line. Some templates put a string between quotes without escaping it."""
    calls: list[ToolCall] = []
    listed = cursor.skip(r"\[")
    while not calls or cursor.skip(r",?\s*(?=[\w.-]+\()"):
        cursor.name, arguments = cursor.expect(r"([\w.-]+)\(", "a call such as name(key=value)")[1], {}
        while not cursor.skip(r"\)"):
            key = cursor.expect(r"(\w+)\s*=", "key=value")[1]
            if not escaped and (quote := cursor.skip("['\"]")):
                follows = r"(?=, \w+=|\)(?:, [\w.-]+\(|\](?:<\|tool_call_end\|>|\Z)))"
                arguments[key] = cursor.until(quote[0] + follows, "the end of a string")
            else:
                arguments[key] = cursor.read(read_literal)
            cursor.at = skip_comma(cursor.text, cursor.at, ")")
        calls.append(cursor.call(arguments))
    if listed:
        cursor.expect(r",?\s*\]", "]")
    return calls


def _lfm(read: Callable[[Cursor], list[ToolCall]]) -> CallFormat:
    end = r"<\|tool_call_end\|>"
    return CallFormat(r"<\|tool_(?:call|list)_start\|>", r"<\|tool_call_start\|>", read, end, end)


_deepseek_tag = "<\uff5ctool\u2581{}\u2581{}\uff5c>".format

HERMES = CallFormat("", "<tool_call>", _json_objects, "</tool_call>", "</tool_call>")
"""The format of Hermes and Qwen, which any model may use."""
LFM, LFM_UNESCAPED = _lfm(_pythonic), _lfm(partial(_pythonic, escaped=False))

# Where two openers match at one place, the first wins.
FORMATS = (
    CallFormat("<function=", r"(?:<tool_call>\s*)?<function=", _qwen_xml, "</tool_call>"),
    CallFormat("<arg_key>", r"<tool_call>(?!\s*[{\[`])", _glm_xml, "</tool_call>"),
    HERMES,
    CallFormat(r"\[TOOL_CALLS\]", r"\[TOOL_CALLS\]", _mistral, "(?!)"),
    CallFormat(  # gpt-oss
        r"<\|channel\|>",
        r"<\|channel\|>commentary to=| ?to=(?=[^\s<]{1,200} ?<\|channel\|>)",
        _harmony,
        r"(?=<\|call\|>|<\|end\|>)",
        r"<\|start\|>assistant|<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+| json)?<\|message\|>",
    ),
    CallFormat(
        _deepseek_tag("call", "begin"),
        _deepseek_tag("call", "begin"),
        _deepseek,
        _deepseek_tag("call", "end"),
        _deepseek_tag("calls?", "(?:begin|end)"),
    ),
    CallFormat(  # DeepSeek V4 and Muse
        "invoke name=",
        f"<{_PREFIX}invoke ",
        _invoke_xml,
        f"</{_PREFIX}invoke>",
        rf"</?{_PREFIX}(?:function_|tool_)?calls>|<\|start\|>assistant| to=[\w.-]{{1,200}}<\|message\|>",
    ),
    CallFormat(  # Gemma 4
        r"<\|tool_call>",
        r"<\|tool_call>",
        partial(_name_then, r"call:([^\s{<]+)", reader=read_literal),
        r"<tool_call\|>",
        r"<tool_call\|>|<\|turn>model\n",
    ),
    LFM,
    CallFormat("<function_calls>", "<function_calls>", _pythonic, "</function_calls>", "</function_calls>"),  # OLMo 3
    CallFormat(  # Inkling
        r"<\|content_invoke_tool_json\|>",
        r"(?:(?<![^>])[\w.-]{1,200})?<\|content_invoke_tool_json\|>",
        _json_objects,
        r"(?=<\|end_message\|>)",
    ),
)
