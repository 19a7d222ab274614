"""An environment's tools: the forms in which they are given, and their descriptions for the model."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from chatflow.data.images import naming_images
from chatflow.envs.calls import EnvCalls
from chatflow.envs.content import Content
from chatflow.records.errors import Refused

_PARAMETER_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's
_FORMS = (
    'A tool is a function with type hints, whose docstring explains each argument under "Args:", or else '
    "cf.Tool(schema, function)"
)


class Tool:
    """A tool that is described by a JSON Schema. Its function, sync or async, gets the arguments by keyword.

        schema = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {...}}}
        tools = [cf.Tool(schema, lambda a, b: a + b)]

    The schema may also be wrapped as OpenAI's API has it, or have `input_schema` for `parameters`. If it is only that
    of the parameters, the tool is named after the function.
    """

    def __init__(self, schema: Mapping[str, Any], function: Callable[..., Any]) -> None:
        if callable(schema) and isinstance(function, Mapping):
            schema, function = function, schema
        if not (isinstance(schema, Mapping) and callable(function)):
            raise Refused(f"a tool needs a JSON Schema and a function, not {schema!r:.80} and {function!r:.80}")
        self.schema, self.function = _read_schema(schema, function), function

    @property
    def name(self) -> str:
        return str(self.schema["name"])


class ToolServer(ABC):
    """An entry of `Env.tools` that stands for all the tools of a server."""

    @abstractmethod
    async def open(self, calls: EnvCalls) -> list[Tool]:
        """Connects for one episode, and leaves what must be closed in its `resources`."""


class ToolFailed(Exception):
    """A server's answer that a call has failed. The model reads the `content` as it is."""

    def __init__(self, content: Content) -> None:
        super().__init__(naming_images(content))
        self.content = content


def entries_of(tools: Any) -> list[Callable[..., Any] | Tool | ToolServer]:
    """The entries of `Env.tools`, with each schema and its function as a `Tool`."""
    if isinstance(tools, ToolServer):
        return [tools]
    if isinstance(tools, str | Mapping | Tool) or callable(tools):
        raise Refused(f"an environment's tools must be a list of functions or of cf.Tool, not {tools!r:.80}")
    return [_entry(each) for each in tools or ()]


def functions_of(tools: Sequence[Callable[..., Any] | Tool]) -> dict[str, Callable[..., Any]]:
    return dict((each.name, each.function) if isinstance(each, Tool) else (each.__name__, each) for each in tools)


def describe(tools: Sequence[Callable[..., Any] | Tool]) -> list[dict[str, Any]]:
    """Each tool's schema in OpenAI's form. A function's comes from its type hints and docstring."""
    schemas: list[dict[str, Any]] = [
        {"type": "function", "function": each.schema} if isinstance(each, Tool) else function_schema(each)
        for each in tools
    ]
    for name, count in Counter(schema["function"]["name"] for schema in schemas).items():
        if count > 1:
            raise Refused(f'two tools have the same name, "{name}"; rename one')
    return schemas


def function_schema(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema  # slow, and few environments have tools

    try:
        schema: dict[str, Any] = get_json_schema(function)
    except Exception as error:  # of several kinds, for hints and docstrings
        name = getattr(function, "__name__", function)
        raise Refused(f"the tool {name} cannot be described to the model: {error}. {_FORMS}") from None
    return schema


def _entry(given: Any) -> Callable[..., Any] | Tool | ToolServer:
    if isinstance(given, Tool | ToolServer) or callable(given):
        entry: Callable[..., Any] | Tool | ToolServer = given
        return entry
    if isinstance(given, tuple | list) and len(given) == 2:
        return Tool(*given)
    if isinstance(given, Mapping):
        keys = [key for key, value in given.items() if callable(value)]
        if len(keys) != 1:
            raise Refused(f"the tool {given!r:.80} needs one function to call; write it as cf.Tool(schema, function)")
        schema = {key: value for key, value in given.items() if key != keys[0]}
        return Tool(schema["schema"] if schema.keys() == {"schema"} else schema, given[keys[0]])
    raise Refused(f"{given!r:.80} is no tool. {_FORMS}")


def _read_schema(given: Mapping[str, Any], function: Callable[..., Any]) -> dict[str, Any]:
    """A copy with `name`, `description` and `parameters`, all of which chat templates take for granted."""
    try:
        schema = json.loads(json.dumps(dict(given), ensure_ascii=False).encode())
    except (TypeError, ValueError) as error:
        raise Refused(f"the schema of a tool, {given!r:.80}, is not JSON: {error}") from None
    schema = schema["function"] if isinstance(schema.get("function"), dict) else schema
    own_name = getattr(function, "__name__", "")
    if schema.get("type") == "object" or "properties" in schema:
        name = schema.pop("name", None) or (own_name if own_name.isidentifier() else schema.get("title"))
        schema = {"name": name, "description": schema.pop("description", ""), "parameters": schema}
    name = schema.get("name") or (own_name if own_name.isidentifier() else None)
    if not isinstance(name, str):
        raise Refused(f'the schema of a tool, {given!r:.80}, needs a "name"')
    parameters = next((schema.pop(key) for key in _PARAMETER_KEYS if key in schema), None) or {}
    properties = parameters.get("properties", {}) if isinstance(parameters, dict) else None
    is_object = isinstance(properties, dict) and parameters.get("type", "object") == "object"
    if not is_object or not all(isinstance(each, dict | bool) for each in parameters.get("properties", {}).values()):
        raise Refused(
            f'the parameters of the tool {name} must be a JSON Schema of an object, as in {{"type": "object", '
            f'"properties": {{"x": {{"type": "integer"}}}}}}, not {parameters!r:.80}'
        )
    if not properties and (named := [key for key, value in parameters.items() if _is_argument(key, value)]):
        raise Refused(f'the parameters of the tool {name} have "{named[0]}" at their top; put it under "properties"')
    parameters.setdefault("type", "object")
    parameters["properties"] = {
        key: each if isinstance(each, dict) else {} for key, each in parameters.get("properties", {}).items()
    }
    described = {"name": name, "description": str(schema.get("description") or ""), "parameters": parameters}
    return described | {key: schema[key] for key in ("return", "strict") if key in schema}


def _is_argument(key: str, value: Any) -> bool:
    """Whether an entry at the top of a schema describes an argument, and so belongs under `properties`."""
    is_keyword = key in ("additionalProperties", "unevaluatedProperties", "propertyNames", "not", "if", "then", "else")
    return not is_keyword and isinstance(value, dict) and isinstance(value.get("type"), str)
