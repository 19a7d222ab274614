"""Each entry of docs/troubleshooting.md starts from words that the source has, with `…` for the parts that vary."""

import ast
import re

import pytest

from tests.test_docs import ROOT, text_of


def text_in(node):
    """A string of the source, with `…` for each value that is put into it."""
    match node:
        case ast.Constant(value=str() as text):
            return re.sub(r"%[.\d]*[sdgfr]", "…", text)
        case ast.JoinedStr(values=parts):
            return "".join(text_in(part) or "…" for part in parts)


@pytest.fixture(scope="module")
def strings():
    """Those of the package, without docstrings."""
    nodes = [node for path in (ROOT / "chatflow").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return {text for node in nodes if node not in docstrings and (text := text_in(node))}


def is_among(message, strings):
    pattern = re.compile(".*".join(map(re.escape, message.split("…"))))
    return any(pattern.search(text) for text in strings)


def test_each_quoted_message_is_in_the_source(strings):
    entries = re.findall(r"^\| (?!It says)(.*?) \|", text_of("docs/troubleshooting.md#by-message"), re.MULTILINE)
    assert len(entries) > 50 and all(re.fullmatch("`[^`]+`", entry) for entry in entries)
    assert [entry for entry in entries if not is_among(entry.strip("`"), strings)] == []


def test_a_reworded_message_is_not_found(strings):
    assert is_among("Giving up after … restarts", strings) and not is_among("Giving up after … attempts", strings)
