"""Describes Python functions to a model."""

from collections.abc import Callable, Sequence
from typing import Any

from chatflow.records.errors import Refused


def describe(tools: Sequence[Callable[..., Any]]) -> list[dict[str, Any]]:
    """Each function's JSON schema, from its type hints and docstring."""
    schemas: dict[str, dict[str, Any]] = {}
    for tool in tools:
        from transformers.utils import get_json_schema  # slow, and few environments have tools

        try:
            schemas[tool.__name__] = get_json_schema(tool)
        except Exception as error:  # of several kinds, for hints and docstrings
            raise Refused(
                f"the tool {getattr(tool, '__name__', tool)} cannot be described to the model: {error}. A tool is a "
                'function with type hints, whose docstring explains each argument under "Args:"'
            ) from None
    if len(schemas) < len(tools):
        raise Refused(f"two tools have the same name, among {', '.join(schemas)}; rename one")
    return list(schemas.values())
