"""Keeps a library from importing a package that it uses only if it is installed."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def as_if_absent(package: str) -> Iterator[None]:
    """Inside, `package` seems not to be installed, unless it has been imported already."""
    with ExitStack() as undo:
        if package not in sys.modules:
            sys.modules[package] = None  # type: ignore[assignment]
            undo.callback(sys.modules.pop, package)
        yield
