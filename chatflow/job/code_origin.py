"""Tells the user's own code, which a resume compares, from that of Python, chatflow and installed libraries."""

import importlib.util
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from chatflow.job.code_digest import is_installed


class UsersCode:
    """The modules that count as the user's: all that are not installed, and the package that defines `value`."""

    def __init__(self, value: Any) -> None:
        package = module_of(value).partition(".")[0]
        self._packages = {package} - {"chatflow", *sys.stdlib_module_names}

    def has_class(self, kind: type) -> bool:
        return self._has(kind.__module__, getattr(sys.modules.get(kind.__module__), "__file__", None))

    def has_globals(self, namespace: Mapping[str, Any]) -> bool:
        """Whether a function with these globals is the user's."""
        return self._has(str(namespace.get("__name__")), namespace.get("__file__"))

    def has_module(self, module: ModuleType) -> bool:
        first_folder = next(iter(vars(module).get("__path__", ())), None)  # a package may have no `__init__.py`
        return self._has(module.__name__, vars(module).get("__file__") or first_folder)

    def imported_files(self, module: str, taken: Iterable[str], package: str | None) -> Iterator[Path]:
        """The user's files that `from module import taken` reads inside `package`. No library is imported for this."""
        with suppress(ImportError, ValueError, AttributeError):
            module = importlib.util.resolve_name(module, package)
            top = importlib.util.find_spec(module.partition(".")[0])
            place = top and (top.origin or next(iter(top.submodule_search_locations or ()), None))
            if top and place and Path(place).exists() and self._has(top.name, place):
                for name in (module, *(f"{module}.{each}" for each in taken)):
                    if (spec := importlib.util.find_spec(name)) and str(spec.origin).endswith(".py"):
                        yield Path(str(spec.origin))

    def _has(self, name: str, file: str | None) -> bool:
        package = name.partition(".")[0]
        if package in self._packages:
            return True
        if file is None:  # a notebook's, or one that is built into Python or an extension
            return package not in sys.stdlib_module_names and not _is_library(package)
        return package != "chatflow" and not is_installed(file)


def module_of(value: Any) -> str:
    """The name of the module that defines `value`. It is empty where there is none, as for `"{}".format`."""
    return str(getattr(value, "__module__", None) or "")


def is_built_in(value: Any) -> bool:
    """Whether a function or a class is chatflow's own."""
    return module_of(value).startswith("chatflow.")


def _is_library(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None)
    return package != "__main__" and bool(file) and is_installed(str(file))
