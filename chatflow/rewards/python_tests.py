"""Checks a row's tests in Python, and rewrites them for `code_harness`. They are parsed here, and never run."""

import ast
import builtins
import re
import sys
import textwrap
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from itertools import compress, count, pairwise
from typing import Any, TypeGuard

from chatflow.rewards.code_blocks import CODE_START
from chatflow.sandbox.bubblewrap import package_folders

_EXITS = ("exit", "quit", "sys.exit")
_RUNNERS = ("unittest.main", "pytest.main")
_FIXTURES = ("capsys", "capfd", "caplog", "monkeypatch", "recwarn", "request", "tmp_path", "tmpdir")  # pytest's own
USABLE_FORMS = "give asserts or test functions as Python, or cases with input and output"
_FIXTURE = re.compile(r"(\w+\.)?fixture\b")
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Definition = _Function | ast.ClassDef
_PARSER_LOCK = threading.Lock()  # neither the filters of warnings nor, in some versions, the parser is safe for threads


class BadTests(Exception):
    """A row's tests cannot judge any completion."""


@dataclass
class PythonTests:
    """A row's tests in Python, as the harness runs them. The default is none, for a program on standard streams."""

    sources: list[str] = field(default_factory=list)
    """Pieces of Python that run after the solution, in its namespace. One that exits ends only itself."""
    written: list[str] = field(default_factory=list)
    """The same lines without what was added for the harness, to be quoted in the reason for a failure."""
    names: set[str] = field(default_factory=set)
    """The names that `sources` expect the solution to define."""
    to_run: list[tuple[str, bool]] = field(default_factory=list)
    """The tests that `sources` define and do not call, each with whether it is a class."""
    entry_point: str | None = None
    imports: str = ""
    """Python that runs before the solution."""
    prompt_code: str = ""
    """The code in the prompt that ends with the entry point's header, as in HumanEval."""


def prepare_tests(sources: list[str], imports: str, entry_point: str | None, prompt: Any) -> PythonTests:
    """Prepares the pieces of Python `sources`. Raises `BadTests` if they would pass or fail every completion."""
    with _parsing():
        _require_imports(_parse(imports).body)
        pieces = _parse_pieces(sources)
        _call_checks(pieces, entry_point)
        body = [statement for piece in pieces for statement in piece]
        nodes = [node for statement in body for node in ast.walk(statement)]
        used = {node.id for node in nodes if isinstance(node, ast.Name)}
        defined = {each.name for each in body if isinstance(each, _Definition)}
        _refuse_fixtures(nodes)
        to_run = _collect_tests(body, used, entry_point)
        _require_imports(body)
        if not any(map(_can_fail, _reachable_nodes(body, {name for name, _ in to_run}))):
            raise BadTests(f"its tests assert nothing; {USABLE_FORMS}")
        names = _solution_names(nodes, used - defined, entry_point)
        modules = [ast.Module(piece, []) for piece in pieces]
        written = list(map(ast.unparse, modules))  # before the rewriter changes the nodes in place
        rewriter = _Rewriter(dict(_imported(nodes)), renames_check="check" in defined)
        rewritten = [ast.unparse(ast.fix_missing_locations(rewriter.visit(module))) for module in modules]
        return PythonTests(rewritten, written, names, to_run, entry_point, imports, _prompt_code(prompt, entry_point))


def python_literal(text: str) -> Any:
    """The value that `text` writes as a Python literal, or `text` itself if it is none."""
    with _parsing(), suppress(ValueError, TypeError, BadTests):
        statements = _parse(text).body
        if len(statements) == 1 and isinstance(statements[0], ast.Expr):
            return ast.literal_eval(statements[0].value)
    return text


@contextmanager
def _parsing() -> Iterator[None]:
    with _PARSER_LOCK, warnings.catch_warnings(action="ignore"):
        yield


def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadTests(f"its tests are no Python ({error}): {source[:80]!r}") from None


def _dedented(source: str) -> str:
    """Dedents source that begins indented. Other source stays, since `dedent` also changes blank lines in strings."""
    return textwrap.dedent(source) if source.lstrip("\n")[:1].isspace() else source


def _parse_pieces(sources: list[str]) -> list[list[ast.stmt]]:
    """The statements of each piece that is not empty."""
    try:
        pieces = [_parse(_dedented(source)).body for source in sources]
    except BadTests:  # the list may hold the lines of one program
        pieces = [_parse("\n".join(sources)).body]
    return [list(map(_as_assertion, piece)) for piece in pieces if piece]


def _solution_names(nodes: list[ast.AST], undefined: set[str], entry_point: str | None) -> set[str]:
    """The names that the solution must define. `undefined` are those that the tests use and have no definition of."""
    names = undefined - set(_bound_names(nodes)) | set(re.findall(r"\w+", entry_point or "")[:1])
    names |= {_callee(node).removeprefix("solution.") for node in nodes if _callee(node).startswith("solution.")}
    return (names - set(vars(builtins))) or names or {"solution"}  # a task may ask for a function `sum`


def _as_assertion(statement: ast.stmt) -> ast.stmt:
    """Turns a comparison that stands alone, such as `f(1) == 2`, into an assertion."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare):
        return ast.Assert(statement.value)
    return statement


def _call_checks(pieces: list[list[ast.stmt]], entry_point: str | None) -> None:
    """Adds a call of each HumanEval-style `check` that the tests do not call, before a later piece redefines it."""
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


def _reachable_nodes(body: list[ast.stmt], names: set[str]) -> Iterator[ast.AST]:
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
    """Refuses tests that use pytest's fixtures. The harness has none, so they would fail every completion."""
    for node in nodes:
        if isinstance(node, _Function) and any(_FIXTURE.match(ast.unparse(each)) for each in node.decorator_list):
            raise BadTests(f"its {node.name} is one of pytest's fixtures, which are not supported")
        if _is_test_function(node):
            given = re.findall(r"\w+", " ".join(map(ast.unparse, node.decorator_list)))  # as by `parametrize`
            if wanted := [each.arg for each in node.args.args if each.arg in _FIXTURES and each.arg not in given]:
                raise BadTests(f"its {node.name} takes {wanted[0]}, but pytest's fixtures are not supported")


def _collect_tests(body: list[ast.stmt], used: set[str], entry_point: str | None) -> list[tuple[str, bool]]:
    """The test functions and classes that the harness must run, for `PythonTests.to_run`.

    Tests that share a name are renamed in place, since each entry of a list may call its function `test`.
    """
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
    """Refuses the import of a module that the sandbox lacks. It has the standard library and installed packages."""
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
    """A transformer that adapts tests to `code_harness`, which defines the names in double underscores."""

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
