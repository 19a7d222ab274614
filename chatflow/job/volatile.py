"""Tells the values in a user's code that may differ between two processes which train alike."""

import ast
import hashlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date
from importlib.util import resolve_name
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from chatflow.config.secret_rules import MASK, Suspicion, is_plain, mask, suspicion_of
from chatflow.config.secret_text import hide_secrets
from chatflow.job.code_digest import is_installed

IN_SET_ORDER = "in the order of a set"

_OF_THE_MOMENT = {
    *("time", "time_ns", "monotonic", "perf_counter", "now", "utcnow", "today", "uuid1", "uuid4", "token_hex"),
    *("getpid", "gethostname", "cpu_count", "mkdtemp", "mkstemp", "TemporaryDirectory", "NamedTemporaryFile"),
    *("getcwd", "cwd"),
}
_LONGEST_SECRET = 4096
_Assignment = tuple[str, ast.expr, str, str]  # a name, its value, and the prefixes of its scope and of its class


def comparable_text(text: str, name: str) -> str:
    """What counts of the text in the variable or key `name`: no secret, no server's address and no folder."""
    if len(text) > _LONGEST_SECRET:
        return text
    if re.fullmatch(r"https?://\S+", text):
        return "a server"
    if re.match(r"/[^\s/]+/", text) and os.path.exists(os.path.dirname(text)):
        return PurePath(text).name
    if not re.fullmatch(r"[\w-]+", name) or suspicion_of(name) is Suspicion.NONE:
        return hide_secrets(text, mask, name=name)
    # A short word may be the answer of a game, or a token of a vocabulary.
    is_word = text and is_plain(text) and not re.search("(?i)pass|pwd|api", name) and text not in os.environ.values()
    return text if is_word else MASK


class Variation(NamedTuple):
    """What counts in place of a value that differs between two processes which run the same source."""

    source: str
    """A digest of the expression that gave it, or `IN_SET_ORDER`."""
    reads: tuple[str, ...] = ()
    """The names in that expression whose own values do not vary."""


def variations(namespace: Mapping[str, Any], importers: tuple[int, ...] = ()) -> dict[str, Variation]:
    """The variables that come from the clock, the module's place or the like, or that were made from a set.

    Each is under its qualified name: `START`, `main.<locals>.start`, or `Judge.start` for an attribute of `self`.
    """
    statements = list(_statements(namespace))
    found = dict(_imported(statements, namespace, (*importers, id(namespace))))
    for name, value, scope, owner in _assigned_in(statements, "", ""):
        parts = list(ast.walk(value))
        calls = [part.func for part in parts if isinstance(part, ast.Call)]
        calls += [part.value for part in parts if isinstance(part, ast.keyword) and part.arg == "default_factory"]
        called = {getattr(function, "attr", None) or getattr(function, "id", None) for function in calls}
        read = {part.id for part in parts if isinstance(part, ast.Name)}
        from_set = any(isinstance(part, ast.Set | ast.SetComp) for part in parts) or bool(called & {"set", "frozenset"})
        from_set = from_set or any(isinstance(namespace.get(each), set | frozenset) for each in read)
        qualified = read | {_qualified(part, scope, owner) for part in parts}
        inherited = {found[each].source for each in qualified if each in found}
        found.pop(name, None)
        if called & _OF_THE_MOMENT or "__file__" in read or inherited - {IN_SET_ORDER}:
            if not called & {"open", "load", "loads", "read_text", "read_bytes", "read_csv"}:
                digest = hashlib.sha256(ast.unparse(value).encode()).hexdigest()[:12]
                found[name] = Variation(digest, tuple(sorted(read - found.keys() - {name, "__file__"})))
        elif (from_set or IN_SET_ORDER in inherited) and "sorted" not in called:
            found[name] = Variation(IN_SET_ORDER)
    return found


def _imported(
    statements: list[ast.stmt], namespace: Mapping[str, Any], importers: tuple[int, ...]
) -> Iterator[tuple[str, Variation]]:
    """The variations that `from ... import` takes from other modules of the user's."""
    for statement in (each for each in statements if isinstance(each, ast.ImportFrom)):
        names = {alias.asname or alias.name: alias.name for alias in statement.names}
        if not any(isinstance(namespace.get(name), str | int | float | list | date | PurePath) for name in names):
            continue
        with suppress(ImportError, KeyError):
            module = resolve_name("." * statement.level + (statement.module or ""), namespace.get("__package__"))
            other = vars(sys.modules[module])
            if not (id(other) in importers or module.startswith("chatflow.") or is_installed(str(other["__file__"]))):
                theirs = variations(other, importers)
                yield from ((name, Variation(theirs[own].source)) for name, own in names.items() if own in theirs)


def _statements(namespace: Mapping[str, Any]) -> Iterator[ast.stmt]:
    """Those of a module's file, or of the cells that IPython has run."""
    sources: list[Any] = list(cells) if isinstance(cells := namespace.get("_ih"), list) else []
    with suppress(OSError, KeyError, TypeError):
        sources.append(Path(namespace["__file__"]).read_bytes())
    for source in sources:
        with suppress(SyntaxError, ValueError):
            yield from ast.parse(source).body


def _assigned_in(statements: list[ast.stmt], scope: str, owner: str) -> Iterator[_Assignment]:
    for statement in statements:
        if isinstance(statement, ast.If | ast.With | ast.Try):
            others = [each for handler in getattr(statement, "handlers", ()) for each in handler.body]
            others += getattr(statement, "orelse", ())
            yield from _assigned_in([*others, *statement.body], scope, owner)  # the last assignment counts
        elif isinstance(statement, ast.ClassDef):
            yield from _assigned_in(statement.body, inner := f"{scope}{statement.name}.", inner)
        elif isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _assigned_in(statement.body, f"{scope}{statement.name}.<locals>.", owner)
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                pairs = [(target, statement.value)]
                if isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple):
                    pairs = list(zip(target.elts, statement.value.elts, strict=False))
                for variable, value in pairs:
                    if name := _qualified(variable, scope, owner):
                        yield name, value, scope, owner


def _qualified(part: ast.AST, scope: str, owner: str) -> str:
    """The qualified name of a variable or of an attribute of `self`. It is empty for anything else."""
    if isinstance(part, ast.Attribute) and owner and getattr(part.value, "id", None) == "self":
        return owner + part.attr
    return scope + part.id if isinstance(part, ast.Name) else ""
