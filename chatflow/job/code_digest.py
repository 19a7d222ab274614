"""Digests of the user's code, which ignore its comments and layout."""

import ast
import hashlib
import inspect
import sysconfig
import textwrap
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from chatflow.config.schema import Config


def code_files(config: Config) -> list[str]:
    references = [config.compute_flow or ""]
    for model in config.models.values():
        references += [model.role, *(entry.function for entry in model.functions)]
    files = (reference.rpartition(":")[0] for reference in references if "://" not in reference)
    return [file for file in files if file.endswith(".py")]


@cache
def is_installed(file: str) -> bool:
    """Whether a module's file is part of Python or of an installed package."""
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return in_packages or file.startswith(tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")))


def file_digest(path: Path) -> str:
    """Of a file, and of the modules beside it that it imports, directly or not."""
    found: dict[Path, str] = {}
    pending = [path]
    while pending:
        if (file := pending.pop()) not in found:
            found[file] = _normalised(file.read_bytes())
            pending += _neighbours(found[file], path.parent)
    return _digest(found.values())


def functions_digest(functions: Iterable[Callable[..., Any]], constants: str) -> str:
    sources = []
    for function in functions:
        try:
            sources.append(_normalised(textwrap.dedent(inspect.getsource(function)).encode()))
        except (OSError, TypeError):  # typed at a prompt, or not a plain function
            sources.append(getattr(function, "__qualname__", type(function).__name__))
    return _digest([*sources, constants])


def _normalised(source: bytes) -> str:
    try:
        return ast.unparse(ast.parse(source))
    except (SyntaxError, ValueError):  # the line that holds a lambda, say
        return source.decode(errors="replace")


def _neighbours(source: str, folder: Path) -> Iterator[Path]:
    """The modules in `folder` that `source` imports.

    `deploy.config_map` follows imports further, as into a package's own modules. This cannot share its search: stored
    runs hold digests of these files in this order, and would refuse to resume with any others.
    """
    for line in source.splitlines():
        words = line.replace(",", " ").split()
        if words[:1] == ["from"]:
            words = ["import", words[1], *(f"{words[1]}.{name}" for name in words[3:])] if len(words) > 3 else []
        for module in words[1:] if words[:1] == ["import"] else ():
            stem = folder.joinpath(*module.split("."))
            yield from (file for file in (Path(f"{stem}.py"), stem / "__init__.py") if file.is_file())


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:12]
