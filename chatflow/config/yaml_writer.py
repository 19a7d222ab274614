"""Writes YAML that means the same to chatflow and to readers of YAML 1.1 and 1.2, such as Kubernetes and editors."""

import re
from collections.abc import Sequence
from typing import Any

import yaml

# Text that starts with a letter or "/" is no number or date in any version of YAML. PyYAML itself quotes words such
# as "no" and "null", but not "y" and "n", which are booleans to Kubernetes.
_NEEDS_NO_QUOTES = re.compile(r"(?![yYnN]\Z)[A-Za-z/]")


def to_yaml(documents: Sequence[Any], *, width: int, allow_unicode: bool) -> str:
    """`documents` as one YAML stream, with keys in their order. Longer lines than `width` are folded."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=width, allow_unicode=allow_unicode)


class _Dumper(yaml.SafeDumper):
    """A dumper that writes no aliases, shows text of several lines as a block, and quotes ambiguous text."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style: str | None
        if not text.replace("\n", "").isprintable():
            style = '"'  # escapes protect carriage returns and no-break spaces, which a reader may change
        elif "\n" in text:
            style = "|"
        else:
            style = None if _NEEDS_NO_QUOTES.match(text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)
