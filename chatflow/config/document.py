"""Parses YAML into plain values, within limits, and remembers where and how each was written.

PyYAML parses the syntax. ruamel.yaml's parser would refuse or misread configs that are in use, such as the override
`params={betas:[0.9, 0.99]}`. The values are built here from PyYAML's nodes, because its constructor drops each value's
line and spelling, reads `007` as 7, and lets duplicate keys through.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from chatflow.records.errors import Refused

MAX_BYTES = 1 << 20
MAX_EXPANDED = 4 << 20  # characters in all values
MAX_DEPTH = 32
MAX_VALUES = 20_000  # an alias counts as all the values that it expands to

Key = tuple[str | int, ...]  # the path to a value, such as ("data", "train", 0)

# YAML 1.2's decimal numbers, except those with leading zeros. In PyYAML's 1.1, 2e-5 is text and 010 is 8.
_DIGITS = r"(?:0|[1-9][0-9]*(?:_[0-9]+)*)"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}\Z")
NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?\Z")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_WORDS_OF_FLOAT = {".inf": "inf", "+.inf": "inf", "-.inf": "-inf", ".nan": "nan"}
_TAG = "tag:yaml.org,2002:"
_PLAIN = "plain"


class _Loader(yaml.BaseLoader):
    """A loader that gives the tag `_PLAIN` to every scalar that has neither quotes nor a tag of its own."""


_Loader.add_implicit_resolver(_PLAIN, re.compile(""), None)


@dataclass(frozen=True)
class Origin:
    """The place and the spelling of one value in a config."""

    place: str
    """`file:line` or the override, for messages. Empty for a value from Python."""
    folder: Path
    """The folder that a relative path in this value starts from."""
    spelling: str | None = None
    """The exact text of a value that was written without quotes, such as `1.10`."""


@dataclass
class Document:
    """A parsed but not yet validated config, with the origin of each of its values."""

    value: Any
    origins: dict[Key, Origin] = field(default_factory=dict)

    def origin(self, key: Key) -> Origin:
        """Where `key` was written, or else the nearest section around it."""
        while key not in self.origins:
            key = key[:-1]
        return self.origins[key]

    def message(self, key: Key, problem: str) -> str:
        """An error message in the form `file:line: dotted.key: problem`."""
        return ": ".join(part for part in (self.origin(key).place, dotted(key), problem) if part)


def dotted(key: Key) -> str:
    return ".".join(str(part) or '""' for part in key)


def parse(text: str, place: Callable[[int], str], folder: Path, root: Key = ()) -> Document:
    """Parses `text` as the value of the key `root`. `place` turns a line number into what a message shows."""
    try:
        _check_nesting(text, place)
        nodes = [node for node in yaml.compose_all(text, _Loader) if (node.tag, node.value) != (_PLAIN, "")]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = error.problem or ""
        if "'\\t'" in problem:
            problem = "a tab; indent with spaces"
        elif mark and text[mark.index - 1 : mark.index + 5] == "${env:":
            problem = 'inside { } or [ ], a reference needs quotes, as in "${env:NAME}"'
        elif "escape" in problem:
            problem += "; put text with backslashes in single quotes"
        elif "mapping values" in problem:
            problem += '; check the indentation, and put text that holds ": " in quotes'
        elif error.context and error.context_mark:
            problem += f", {error.context} from line {error.context_mark.line + 1}"
        raise Refused(f"{place(mark.line + 1 if mark else 1)}: not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Refused(f"{place(line)}: the control character {chr(error.character)!r}; remove it") from None
    if len(nodes) > 1:
        raise Refused(f'{place(nodes[1].start_mark.line + 1)}: a second document; remove the "---" above it')
    builder = _Builder(place, folder)
    if not nodes:
        return Document(None, {root: Origin(place(1), folder)})
    return Document(builder.build(nodes[0], root, nodes[0]), builder.origins)


def _check_nesting(text: str, place: Callable[[int], str]) -> None:
    """Checks the limits on the parser's events, before deep nesting can overflow the stack in PyYAML's composer."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, yaml.BaseLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        _check_limits(depth, count // 3, place(event.start_mark.line + 1 if event.start_mark else 1))


def _check_limits(depth: int, count: int, place: str) -> None:
    if depth > MAX_DEPTH:
        raise Refused(f"{place}: nested more than {MAX_DEPTH} levels deep, aliases included; flatten it")
    if count > MAX_VALUES:
        raise Refused(f"{place}: more than {MAX_VALUES:,} values, aliases included; move data to a file of its own")


class _Builder:
    """A converter from YAML nodes to plain values, which records their origins and expands aliases into copies."""

    def __init__(self, place: Callable[[int], str], folder: Path) -> None:
        self.place, self.folder = place, folder
        self.origins: dict[Key, Origin] = {}
        self.count = self.characters = self.entries = 0

    def build(self, node: yaml.Node, key: Key, named_at: yaml.Node) -> Any:
        """The value of `node`. Its origin is the line of `named_at`, which in a mapping is the node of its key."""
        place = self._visit(named_at, len(key))
        tag = node.tag.removeprefix(_TAG)
        if tag not in (_PLAIN, "str", "seq", "map", "int", "float", "bool", "null"):
            raise Refused(f"{place}: the tag {node.tag} is not supported; write a plain value")
        plain = isinstance(node, yaml.ScalarNode) and node.tag == _PLAIN
        self.origins[key] = Origin(place, self.folder, node.value if plain else None)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*key, index), item) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            entries = {self._name(name, key): (name, value) for name, value in self._entries(node, key, 0)}
            return {name: self.build(value, (*key, name), at) for name, (at, value) in entries.items()}
        self.characters += len(node.value)
        if self.characters > MAX_EXPANDED:
            raise Refused(f"{place}: aliases expand to more than {MAX_EXPANDED >> 20} MiB; use fewer")
        return _scalar(node.value) if tag != "str" else node.value

    def _visit(self, node: yaml.Node, depth: int) -> str:
        self.count += 1
        place = self.place(node.start_mark.line + 1)
        _check_limits(depth, self.count, place)
        return place

    def _name(self, node: yaml.Node, key: Key) -> Any:
        """The name of a mapping's entry. It is text, except that a parameter's own mapping may have integer keys."""
        inside_a_parameter = "params" in key[:-1]
        numbered = inside_a_parameter and node.tag == _PLAIN and _INTEGER.match(node.value)
        return _scalar(node.value) if numbered else node.value

    def _entries(self, node: yaml.Node, key: Key, depth: int) -> Iterator[tuple[yaml.Node, yaml.Node]]:
        """A mapping's entries. Those merged in by `<<` come first, so that its own entries replace them."""
        place = self._visit(node, depth)
        if not isinstance(node, yaml.MappingNode):
            raise Refused(f'{place}: "<<" merges mappings only')
        self.entries += len(node.value)  # which may replace each other in a merge, and so never be built
        _check_limits(depth, self.entries // 10, place)
        lines: dict[str, int] = {}
        for name, value in node.value:
            at = self.place(name.start_mark.line + 1)
            if not isinstance(name, yaml.ScalarNode):
                raise Refused(f"{at}: a key must be a name; put text that starts with {{ or [ in quotes")
            if name.value in lines:
                raise Refused(
                    f"{at}: {dotted((*key, name.value))}: duplicate key, first on line "
                    f"{lines[name.value]}; keep one of them"
                )
            lines[name.value] = name.start_mark.line + 1
            if name.value == "<<" and not name.style:
                for merged in reversed(value.value if isinstance(value, yaml.SequenceNode) else [value]):
                    yield from self._entries(merged, key, depth + 1)
        yield from ((name, value) for name, value in node.value if name.value != "<<" or name.style)


def _scalar(text: str) -> Any:
    word = text.lower()
    if text in (word, word.upper(), word.capitalize()) and word in _WORDS:
        return _WORDS[word]
    if word in _WORDS_OF_FLOAT:
        return float(_WORDS_OF_FLOAT[word])
    if len(text) > 100 or not NUMBER.match(text):
        return text
    return int(text) if _INTEGER.match(text) else float(text)
