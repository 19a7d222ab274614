"""Reads a row's tests, in the forms that datasets of code have, for the `code` reward."""

import ast
import builtins
import json
import re
import sys
import textwrap
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from itertools import compress, count, pairwise
from typing import Any, TypeGuard

from chatflow.rewards.code_blocks import CODE_START
from chatflow.rewards.signatures import ground_truth
from chatflow.sandbox.bubblewrap import package_folders

TEST_COLUMNS = (
    *("tests", "test", "test_list", "test_cases", "test_code", "unit_tests", "input_output", "verification_info"),
    *("public_tests", "private_tests", "generated_tests"),
)
COLUMNS = (*TEST_COLUMNS, "inputs", "outputs", "entry_point", "fn_name", "test_imports", "test_setup_code")
"""All that are read, besides the prompt and the reference."""
_INPUTS, _OUTPUTS = ("inputs", "input", "stdin"), ("outputs", "output", "expected_output", "stdout", "expected")
_EXITS = ("exit", "quit", "sys.exit")
_RUNNERS = ("unittest.main", "pytest.main")
_FIXTURES = ("capsys", "capfd", "caplog", "monkeypatch", "recwarn", "request", "tmp_path", "tmpdir")  # pytest's own
_FORMS = "give asserts or test functions as Python, or cases with input and output"
_FIXTURE = re.compile(r"(\w+\.)?fixture\b")
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Definition = _Function | ast.ClassDef
_parsing = threading.Lock()  # neither the filters of warnings nor, in some versions, the parser is safe for threads


class BadTests(Exception):
    """A row's tests cannot judge any completion."""


@dataclass
class Tests:
    """A row's tests, ready for the sandbox."""

    sources: list[str] = field(default_factory=list)
    """Pieces of Python that run after the solution, in its namespace. One that exits ends only itself."""
    written: list[str] = field(default_factory=list)
    """The same lines without what was added for the harness, to be quoted."""
    names: set[str] = field(default_factory=set)
    """What `sources` expect the solution to define."""
    to_run: list[tuple[str, bool]] = field(default_factory=list)
    """The tests that `sources` define and do not call, each with whether it is a class."""
    entry_point: str | None = None
    imports: str = ""
    """Python that runs before the solution."""
    prompt_code: str = ""
    """The code in the prompt that ends with the entry point's header, as in HumanEval."""
    cases: list[tuple[str, str]] = field(default_factory=list)
    """Each is a standard input, and the standard output that is expected."""


def read_tests(row: Mapping[str, Any]) -> Tests | None:
    """The tests in all of the row's test columns, or else in `inputs` or its reference. Raises `BadTests`."""
    given = [row[name] for name in TEST_COLUMNS if row.get(name) not in (None, "", [])]
    if not given and row.get("inputs") and row.get("outputs"):
        given.append({"inputs": row["inputs"], "outputs": row["outputs"]})
    if not given and _may_be_tests(reference := ground_truth(row)):
        given = [reference]
    entry_point = row.get("entry_point") or None
    found = list(_flattened(given, row.get("fn_name") or None))
    sources = [each for each in found if isinstance(each, str)]
    tests = Tests(cases=[each for each in found if isinstance(each, tuple)], imports=_lines(row.get("test_imports")))
    if sources:
        tests.entry_point = entry_point and str(entry_point)
        with _parsing, warnings.catch_warnings(action="ignore"):
            _require_imports(_parse(tests.imports).body)
            _prepare(tests, [_lines(row.get("test_setup_code")), *sources])
            tests.prompt_code = _prompt_code(row.get("prompt"), tests.entry_point)
    return tests if found else None


def _may_be_tests(reference: Any) -> bool:
    """In a mixed dataset, the reference of another row may be an answer in maths."""
    return bool(re.search(r"""assert|["'](inputs?|stdin)["']""", str(reference)))


def _lines(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list | tuple) else str(value or "")


def _flattened(value: Any, function: str | None) -> Iterator[str | tuple[str, str]]:
    """Pieces of Python, and cases for standard streams. Cases for a `function` become Python."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = _decoded(value)
    if isinstance(value, str):
        fenced = re.fullmatch(r"\s*```\w*\n(.*)```\s*", value, re.DOTALL)
        yield from [fenced[1] if fenced else value] if value.strip() else []
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _flattened(each, function)
    elif isinstance(value, Mapping):
        yield from _from_mapping({key: item for key, item in value.items() if item is not None}, value, function)
    elif value is not None:
        raise BadTests(f"its tests hold {value!r:.80}; {_FORMS}")


def _decoded(text: str) -> Any:
    """A list or a mapping in a table's cell, as JSON or as Python writes it."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with _parsing, warnings.catch_warnings(action="ignore"), suppress(ValueError, TypeError, BadTests):
        statements = _parse(text).body
        if len(statements) == 1 and isinstance(statements[0], ast.Expr):
            return ast.literal_eval(statements[0].value)
    return text


def _from_mapping(
    filled: Mapping[str, Any], whole: Mapping[str, Any], function: str | None
) -> Iterator[str | tuple[str, str]]:
    """`filled` leaves out the keys that a table gives to every row, with None where the row has none."""
    function = filled.get("fn_name") or function
    if str(filled.get("language", "python")).lower() not in ("python", "python3"):
        raise BadTests(f"its tests are for {filled['language']}, and only Python is run")
    input_key = next((key for key in _INPUTS if key in filled), None)
    output_key = next((key for keys in (filled, whole) for key in _OUTPUTS if key in keys), None)
    if not (input_key and output_key):
        nested = [filled[key] for key in (*TEST_COLUMNS, "assert_case", "functional") if key in filled]
        if filled and not nested:
            raise BadTests(f"its tests have the keys {', '.join(map(str, filled)):.200}; {_FORMS}")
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
    if isinstance(arguments, str):  # a line of JSON for each
        with suppress(ValueError):
            arguments, expected = [json.loads(line) for line in arguments.splitlines()], json.loads(str(expected))
    if not str(function).isidentifier():
        raise BadTests(f"its fn_name is {function!r:.80}, which is no name of a function")
    arguments = arguments if isinstance(arguments, list) else [arguments]
    callee = f"(Solution().{function} if 'Solution' in globals() else {function})"
    return f"assert __matches__({callee}(*{arguments!r}), {expected!r})"


def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadTests(f"its tests are no Python ({error}): {source[:80]!r}") from None


def _dedented(source: str) -> str:
    """Other text stays as it is, since `dedent` would also empty the blank lines inside a string."""
    return textwrap.dedent(source) if source.lstrip("\n")[:1].isspace() else source


def _prepare(tests: Tests, sources: list[str]) -> None:
    """Fills in `sources`, `written`, `names` and `to_run`."""
    try:
        pieces = [_parse(_dedented(source)).body for source in sources]
    except BadTests:  # the list may hold the lines of one program
        pieces = [_parse("\n".join(sources)).body]
    pieces = [list(map(_as_assertion, piece)) for piece in pieces if piece]
    _call_checks(pieces, tests.entry_point)
    body = [statement for piece in pieces for statement in piece]
    nodes = [node for statement in body for node in ast.walk(statement)]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    defined = {each.name for each in body if isinstance(each, _Definition)}
    _refuse_fixtures(nodes)
    tests.to_run = _name_tests(body, used, tests.entry_point)
    _require_imports(body)
    if not any(map(_can_fail, _reached(body, {name for name, _ in tests.to_run}))):
        raise BadTests(f"its tests assert nothing; {_FORMS}")
    names = used - defined - set(_bound_names(nodes)) | set(re.findall(r"\w+", tests.entry_point or "")[:1])
    names |= {_callee(node).removeprefix("solution.") for node in nodes if _callee(node).startswith("solution.")}
    tests.names = (names - set(vars(builtins))) or names or {"solution"}  # a task may ask for a function `sum`
    tests.written = [ast.unparse(ast.Module(piece, [])) for piece in pieces]
    rewriter = _Rewriter(dict(_imported(nodes)), renames_check="check" in defined)
    tests.sources = [ast.unparse(ast.fix_missing_locations(rewriter.visit(ast.Module(each, [])))) for each in pieces]


def _as_assertion(statement: ast.stmt) -> ast.stmt:
    """A comparison on its own is meant as one."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare):
        return ast.Assert(statement.value)
    return statement


def _call_checks(pieces: list[list[ast.stmt]], entry_point: str | None) -> None:
    """Calls each `check` that the tests do not call, before the next piece that has its own replaces it."""
    has_check = [any(isinstance(each, _Definition) and each.name == "check" for each in piece) for piece in pieces]
    for start, end in pairwise([*compress(count(), has_check), len(pieces)]):
        nodes = (node for piece in pieces[start:end] for statement in piece for node in ast.walk(statement))
        if not any(isinstance(node, ast.Name) and node.id == "check" for node in nodes):
            if not entry_point:
                raise BadTests("its tests define check and never call it; give the function to check as entry_point")
            pieces[end - 1] += _parse(f"check({entry_point})").body


def _imported(nodes: list[ast.AST]) -> Iterator[tuple[str, str]]:
    """Each name that an import binds, with the full name that it stands for."""
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((alias.asname or alias.name, module + alias.name) for alias in node.names)


def _reached(body: list[ast.stmt], names: set[str]) -> Iterator[ast.AST]:
    """The nodes at the top level, and those in the definitions that they or `names` lead to."""
    pending = [each for each in body if not isinstance(each, _Definition) or each.name in names]
    while pending:
        for node in ast.walk(pending.pop()):
            yield node
            if isinstance(node, ast.Name) and node.id not in names:
                names = names | {node.id}
                pending += [each for each in body if isinstance(each, _Definition) and each.name == node.id]


def _can_fail(node: ast.AST) -> bool:
    return isinstance(node, ast.Assert | ast.Raise) or bool(re.search("assert|raises|exit|fail", _callee(node)))


def _callee(node: ast.AST) -> str:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
        return ast.unparse(node.func)
    return ""


def _bound_names(nodes: list[ast.AST]) -> Iterator[str]:
    """The tests' own variables, and what they import from anywhere but the solution."""
    for node in nodes:
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and node.module != "solution"):
            yield from (alias.asname or alias.name for alias in node.names)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.arg):
            yield node.arg


def _is_test_function(node: ast.AST) -> TypeGuard[_Function]:
    return isinstance(node, _Function) and node.name.startswith("test")


def _refuse_fixtures(nodes: list[ast.AST]) -> None:
    """A test that lacks its fixture would fail every completion."""
    for node in nodes:
        if isinstance(node, _Function) and any(_FIXTURE.match(ast.unparse(each)) for each in node.decorator_list):
            raise BadTests(f"its {node.name} is one of pytest's fixtures, which are not supported")
        if _is_test_function(node):
            given = re.findall(r"\w+", " ".join(map(ast.unparse, node.decorator_list)))  # as by `parametrize`
            if wanted := [each.arg for each in node.args.args if each.arg in _FIXTURES and each.arg not in given]:
                raise BadTests(f"its {node.name} takes {wanted[0]}, but pytest's fixtures are not supported")


def _name_tests(body: list[ast.stmt], used: set[str], entry_point: str | None) -> list[tuple[str, bool]]:
    """Gives `Tests.to_run`. Each entry of a list may call its function `test`, so those of one name are renamed."""
    found: dict[str, bool] = {}
    with_tests: set[str] = set()  # the classes that have some, or inherit them
    for node in body:
        if isinstance(node, ast.ClassDef):
            if any(map(_is_test_function, node.body)) or with_tests.intersection(map(ast.unparse, node.bases)):
                with_tests.add(node.name)
            if not (node.name in with_tests and (node.bases or node.name.startswith("Test"))):
                continue
        elif not _is_test_function(node) or node.name in used:
            continue
        else:
            required = [each.arg for each in node.args.args[: len(node.args.args) - len(node.args.defaults)]]
            if required and not node.decorator_list and not (required == ["candidate"] and entry_point):
                raise BadTests(f"its {node.name} takes {required[0]}, but pytest's fixtures are not supported")
        if node.name in found:
            node.name += f"_{len(found)}"
        found[node.name] = isinstance(node, ast.ClassDef)
    return list(found.items())


def _require_imports(body: list[ast.stmt]) -> None:
    """The sandbox has Python's own modules and the installed packages, and no other folder of this process's path."""
    modules: list[str] = []
    for node in body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules += [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or "."]
        elif isinstance(node, ast.Expr) and _callee(node.value).startswith("sys.path."):
            break  # later ones may be in a folder that the sandbox has as `readable`
    for module in modules:
        top = module.partition(".")[0]
        is_there = top in ("solution", "__main__") or top in sys.stdlib_module_names
        if not (is_there or (top and PathFinder.find_spec(top, package_folders()))):
            raise BadTests(
                f"its tests import {module}, which is not among the installed packages that the sandbox sees "
                "(a completion is the module solution)"
            )


class _Rewriter(ast.NodeTransformer):
    """Adapts tests to `code_harness`, which defines the names with underscores."""

    def __init__(self, imported: Mapping[str, str], renames_check: bool) -> None:
        self._imported = imported
        self._renames_check = renames_check  # since a solution may have a helper of that name

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        first, dot, rest = _callee(node).partition(".")
        callee = self._imported.get(first, first) + dot + rest
        if callee in _RUNNERS:  # the harness runs the tests that these would find
            return ast.Constant(None)
        if callee in _EXITS:  # the tests may end themselves, and the solution may not
            node.func = ast.Name("__end_tests__")
        return node

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        self.generic_visit(node)
        if node.exc and ast.unparse(node.exc).partition("(")[0] == "SystemExit":
            status = node.exc.args if isinstance(node.exc, ast.Call) else []
            return ast.Expr(ast.Call(ast.Name("__end_tests__"), status, []))
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if any(isinstance(operator, ast.Eq | ast.NotEq | ast.In) for operator in node.ops):
            node.left, *node.comparators = [
                ast.Call(ast.Name("__genuine__"), [each], []) if isinstance(each, ast.Call | ast.Name) else each
                for each in (node.left, *node.comparators)
            ]
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name("__check__") if self._renames_check and node.id == "check" else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.name = "__check__" if self._renames_check and node.name == "check" and not node.col_offset else node.name
        return self.generic_visit(node)


def _prompt_code(prompt: Any, entry_point: str | None) -> str:
    """The code around the entry point's header, which may stand between sentences or in a fence."""
    if isinstance(prompt, list):
        prompt = next((each.get("content") for each in reversed(prompt) if each.get("role") == "user"), None)
    if not (entry_point and isinstance(prompt, str)):
        return ""
    header = re.compile(rf"^(?:async )?def {re.escape(entry_point)}\(", re.MULTILINE)
    for part in reversed(re.split(r"^```.*\n?", prompt, flags=re.MULTILINE)):
        if (found := header.search(part)) and (start := CODE_START.search(part)):
            ends = [found.end() + each.start() for each in re.finditer(r"(?m)^\S", part[found.end() :])]
            for code in (part[begin:end] for begin in (0, start.start()) for end in (None, *ends[:20])):
                for ending in ("", "\n    pass"):
                    with suppress(BadTests):
                        _parse(code + ending)
                        return code
    return ""
