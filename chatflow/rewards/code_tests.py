"""Reads a row's tests, in the forms that datasets of code have, for the `code` reward."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from chatflow.rewards.python_tests import USABLE_FORMS, BadTests, PythonTests, prepare_tests, python_literal
from chatflow.rewards.signatures import ground_truth

TEST_COLUMNS = (
    *("tests", "test", "test_list", "test_cases", "test_code", "unit_tests", "input_output", "verification_info"),
    *("public_tests", "private_tests", "generated_tests"),
)
COLUMNS = (*TEST_COLUMNS, "inputs", "outputs", "entry_point", "fn_name", "test_imports", "test_setup_code")
"""All the columns that the reward reads, besides the prompt and the reference."""
_INPUTS, _OUTPUTS = ("inputs", "input", "stdin"), ("outputs", "output", "expected_output", "stdout", "expected")


class Tests(NamedTuple):
    """A row's tests, ready for the sandbox. A completion must pass both kinds."""

    python: PythonTests | None
    cases: list[tuple[str, str]]
    """Each is a standard input, and the standard output that is expected."""


def read_tests(row: Mapping[str, Any]) -> Tests | None:
    """The tests in all of the row's test columns, or else in `inputs` or its reference. Raises `BadTests`."""
    given = [row[name] for name in TEST_COLUMNS if row.get(name) not in (None, "", [])]
    if not given and row.get("inputs") and row.get("outputs"):
        given.append({"inputs": row["inputs"], "outputs": row["outputs"]})
    if not given and _may_be_tests(reference := ground_truth(row)):
        given = [reference]
    found = list(_flattened(given, row.get("fn_name") or None))
    sources = [each for each in found if isinstance(each, str)]
    if not found:
        return None
    cases = [each for each in found if isinstance(each, tuple)]
    if not sources:
        return Tests(None, cases)
    python = prepare_tests(
        [_lines(row.get("test_setup_code")), *sources],
        imports=_lines(row.get("test_imports")),
        entry_point=str(row["entry_point"]) if row.get("entry_point") else None,
        prompt=row.get("prompt"),
    )
    return Tests(python, cases)


def _may_be_tests(reference: Any) -> bool:
    """Whether a reference looks like tests. In a mixed dataset, it may instead be an answer in maths."""
    return bool(re.search(r"""assert|["'](inputs?|stdin)["']""", str(reference)))


def _lines(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list | tuple) else str(value or "")


def _flattened(value: Any, function: str | None) -> Iterator[str | tuple[str, str]]:
    """Yields the tests in a value: pieces of Python, and (input, output) cases for standard streams.

    With the name of a `function`, each case is a call of that, and becomes a piece of Python.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = _decoded(value)
    if isinstance(value, str):
        fenced = re.fullmatch(r"\s*```\w*\n(.*)```\s*", value, re.DOTALL)
        yield from [fenced[1] if fenced else value] if value.strip() else []
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _flattened(each, function)
    elif isinstance(value, Mapping):
        yield from _from_mapping(value, function)
    elif value is not None:
        raise BadTests(f"its tests hold {value!r:.80}; {USABLE_FORMS}")


def _decoded(text: str) -> Any:
    """Parses a list or a mapping that a table's cell holds as JSON or as Python. Other text stays as it is."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return python_literal(text)


def _from_mapping(whole: Mapping[str, Any], function: str | None) -> Iterator[str | tuple[str, str]]:
    """The tests in a mapping, which is one case, lists of inputs and outputs, or a wrapper around further tests."""
    # A table gives every row the same keys, with None where the row has no value. Only an expected output may be None.
    filled = {key: item for key, item in whole.items() if item is not None}
    function = filled.get("fn_name") or function
    if str(filled.get("language", "python")).lower() not in ("python", "python3"):
        raise BadTests(f"its tests are for {filled['language']}, and only Python is run")
    input_key = next((key for key in _INPUTS if key in filled), None)
    output_key = next((key for keys in (filled, whole) for key in _OUTPUTS if key in keys), None)
    if not (input_key and output_key):
        nested = [filled[key] for key in (*TEST_COLUMNS, "assert_case", "functional") if key in filled]
        if filled and not nested:
            raise BadTests(f"its tests have the keys {', '.join(map(str, filled)):.200}; {USABLE_FORMS}")
        yield from _flattened(nested, function)
        return
    inputs, outputs = whole[input_key], whole[output_key]
    is_many = input_key == "inputs" or (not function and isinstance(inputs, list) and isinstance(outputs, list))
    if not (is_many and isinstance(inputs, list) and isinstance(outputs, list)):
        inputs, outputs = [inputs], [outputs]
    if len(inputs) != len(outputs):
        raise BadTests(f"its tests have {len(inputs)} inputs and {len(outputs)} outputs")
    if not function and filled.get("testtype") == "functional":
        raise BadTests("its cases call a function, but it has no fn_name")
    for given, expected in zip(inputs, outputs, strict=True):
        yield _call_as_python(function, given, expected) if function else (_as_stream(given), _as_stream(expected))


def _as_stream(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise BadTests(f"a case holds {value!r:.80}, which is no text; for a function's arguments, give its fn_name")
    return "\n".join(map(str, lines))


def _call_as_python(function: str, arguments: Any, expected: Any) -> str:
    if isinstance(arguments, str):  # a line of JSON for each argument
        with suppress(ValueError):
            arguments, expected = [json.loads(line) for line in arguments.splitlines()], json.loads(str(expected))
    if not str(function).isidentifier():
        raise BadTests(f"its fn_name is {function!r:.80}, which is no name of a function")
    arguments = arguments if isinstance(arguments, list) else [arguments]
    callee = f"(Solution().{function} if 'Solution' in globals() else {function})"
    return f"assert __matches__({callee}(*{arguments!r}), {expected!r})"
