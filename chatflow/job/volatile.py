"""Tells the values in a user's code that may differ between two processes which train alike."""

import ast
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from chatflow.config.secret_rules import MASK, Suspicion, is_plain, mask, suspicion_of
from chatflow.config.secret_text import hide_secrets

IN_SET_ORDER = "in the order of a set"

_OF_THE_MOMENT = {
    *("time", "time_ns", "monotonic", "perf_counter", "now", "utcnow", "today", "uuid1", "uuid4", "token_hex"),
    *("getpid", "gethostname", "cpu_count", "mkdtemp", "mkstemp", "TemporaryDirectory", "NamedTemporaryFile"),
    *("getcwd", "cwd"),
}
_LONGEST_SECRET = 4096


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


def variations(namespace: Mapping[str, Any]) -> dict[str, str]:
    """The globals whose value is not all that their source says.

    One that comes from the clock, the module's place or the like has a digest of its source to stand for it, and one
    that was made from a set has `IN_SET_ORDER`.
    """
    found: dict[str, str] = {}
    for name, value in _assignments(namespace):
        parts = list(ast.walk(value))
        calls = (part.func for part in parts if isinstance(part, ast.Call))
        called = {getattr(function, "attr", None) or getattr(function, "id", None) for function in calls}
        read = {part.id for part in parts if isinstance(part, ast.Name)}
        from_set = any(isinstance(part, ast.Set | ast.SetComp) for part in parts) or bool(called & {"set", "frozenset"})
        from_set = from_set or any(isinstance(namespace.get(each), set | frozenset) for each in read)
        inherited = {found.get(each) for each in read}
        found.pop(name, None)
        if called & _OF_THE_MOMENT or "__file__" in read or inherited - {None, IN_SET_ORDER}:
            reads_file = called & {"open", "load", "loads", "read_text", "read_bytes", "read_csv"}
            found |= {} if reads_file else {name: hashlib.sha256(ast.unparse(value).encode()).hexdigest()[:12]}
        elif (from_set or IN_SET_ORDER in inherited) and "sorted" not in called:
            found[name] = IN_SET_ORDER
    return found


def _assignments(namespace: Mapping[str, Any]) -> Iterator[tuple[str, ast.expr]]:
    """Those at the top level of a module's file, or of the cells that IPython has run."""
    sources: list[Any] = list(cells) if isinstance(cells := namespace.get("_ih"), list) else []
    with suppress(OSError, KeyError, TypeError):
        sources.append(Path(namespace["__file__"]).read_bytes())
    for source in sources:
        with suppress(SyntaxError, ValueError):
            yield from _assigned_in(ast.parse(source).body)


def _assigned_in(statements: list[ast.stmt]) -> Iterator[tuple[str, ast.expr]]:
    for statement in statements:
        if isinstance(statement, ast.If | ast.With | ast.Try):
            yield from _assigned_in(statement.body)
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                if isinstance(target, ast.Name):
                    yield target.id, statement.value
