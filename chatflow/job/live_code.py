"""Digests of the user's functions and classes as they are in memory, with the values that they read.

Stored runs hold these digests, so a change to any rule here would make them refuse to resume.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, timedelta
from numbers import Number
from pathlib import Path, PurePath
from string import Template
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from chatflow.flow.declare import LossSpec
from chatflow.job import bytecode
from chatflow.job.code_digest import file_digest
from chatflow.job.code_origin import UsersCode
from chatflow.job.code_state import CodeState, cells, defaults
from chatflow.job.volatile import IN_SET_ORDER, Variation, comparable_text, variations

WHOLE = ""
"""The key of the digest of everything, in what `describe` returns. The other keys only serve to name a change."""

_MAX_DEPTH = 100
_SHORTEST_DISTINCT = 8  # characters. A shorter secret may occur in any text, so it must be the whole of one
_MOST_SETTINGS = 100  # a larger container is data, which is not searched for secrets
_STATE = "state"  # stands for a value that the code itself changes
_PLAIN_BASES = ("builtins", "abc", "typing", "chatflow", "pydantic")  # which add no attributes of their own that vary


def describe(
    value: Any, *, docstrings: bool = False, secrets: Mapping[str, str] = MappingProxyType({})
) -> dict[str, str]:
    """Digests of `value`, and of each function and variable of the user's that it reaches.

    What a library made, such as a client, counts by its type alone. So does what the code itself changes.
    With `docstrings`, those and annotations count too, since a model reads them in a tool's description.
    Each of the texts in `secrets` counts as what it maps to.
    """
    users = UsersCode(value)
    # The first walk only finds the functions, which show the second one what the code changes and which names it uses.
    survey = _Description(users, CodeState(), set(), docstrings, secrets)
    survey.of(value)
    names = {name for function in survey.functions for name in bytecode.names_used(function.__code__)}
    description = _Description(users, CodeState(survey.functions), names, docstrings, secrets)
    files = {Path(function.__code__.co_filename) for function in survey.functions}
    description.folders = {str(folder) for file in files if file.is_absolute() for folder in file.parents[:-1]}
    return {WHOLE: _digest([description.of(value)])} | {name: _digest(each) for name, each in description.parts.items()}


class _Description:
    """One walk over the objects that a value reaches, which turns each into a text that is equal in every process."""

    def __init__(
        self, users: UsersCode, state: CodeState, names: set[str], docstrings: bool, secrets: Mapping[str, str]
    ) -> None:
        """`names` are those that the code uses, to which the walk adds."""
        self._users, self._state, self._names, self._docstrings = users, state, names, docstrings
        self._secrets = secrets
        self.functions: list[FunctionType] = []
        self.folders: set[str] = set()  # those that hold the code, and so change when it is moved
        self.parts: dict[str, list[str]] = {}  # the texts of each function and variable, by its name in a refusal
        self._seen: dict[int, tuple[Any, str]] = {}  # it holds each object, so that no other gets its id
        self._variations: dict[int, Mapping[str, Variation]] = {}
        self._depth = 0
        self._in_data = False  # inside a container of over `_MOST_SETTINGS` entries

    def of(self, value: Any, name: str = "") -> str:
        """A text that stands for `value`, which is held under `name`."""
        if isinstance(value, enum.Enum):
            return f"{value.name} {self.of(value.value)}"
        if isinstance(value, str | PurePath) and str(value) in self.folders:
            return "a folder of the code"
        if isinstance(value, str):
            for secret, masked in self._secrets.items():
                if secret == value or len(secret) >= _SHORTEST_DISTINCT:
                    value = value.replace(secret, masked)
            return repr(comparable_text(value, name) if name and not self._in_data else str(value))
        if type(value) is int:
            return hex(value)  # repr refuses one of thousands of digits
        if value is None or isinstance(value, Number | np.bool_ | bytes | range | slice | date | timedelta):
            return repr(value)
        if self._state.is_changed(value):
            return _STATE
        if id(value) not in self._seen and self._depth < _MAX_DEPTH:
            self._seen[id(value)] = value, _name(value)  # a reference back to it, in a cycle, gets only its name
            outer = self._depth, self._in_data
            self._depth += 1
            self._in_data |= isinstance(value, dict | list | tuple | set | frozenset) and len(value) > _MOST_SETTINGS
            self._seen[id(value)] = value, _digest(self._contents(value, name))
            self._depth, self._in_data = outer
        return self._seen[id(value)][1] if id(value) in self._seen else _name(value)

    def _contents(self, value: Any, name: str) -> Iterator[str]:
        yield _name(value)
        if isinstance(value, dict | MappingProxyType):
            items = [(self.of(key), key, item) for key, item in list(value.items())]
            for text, key, item in sorted(items, key=lambda each: each[0]):
                if not self._state.is_rebound(value, key):
                    yield f"{text} {self.of(item, key if isinstance(key, str) else '')}"
        elif isinstance(value, list | tuple | deque | set | frozenset):
            texts = [self.of(item, name) for item in list(value)]
            yield from sorted(texts) if isinstance(value, set | frozenset) else texts
        elif isinstance(value, np.ndarray | torch.Tensor):
            yield from self._array(value)
        elif isinstance(value, FunctionType):
            yield from self._function(value)
        elif isinstance(value, type):
            yield from self._class(value)
        elif not isinstance(value, ModuleType):  # the function that reads a module says which of its names
            yield from (self.of(part, name) for part in _wrapped(value))
        if self._has_own_attributes(value):
            yield from self._instance(value)

    def _has_own_attributes(self, value: Any) -> bool:
        if (kind := type(value)) in (dict, list, tuple) or isinstance(value, type):
            return False
        return kind in (SimpleNamespace, Namespace) or self._users.has_class(kind)

    def _entries_read(self, value: Any, code: CodeType | None, variable: str) -> Any:
        """Only the entries of `value` that `code` reads, if it reads fixed ones, as in `args.scale`. Else `value`."""
        is_mapping = type(value) is dict
        if code is None or not (is_mapping or self._has_own_attributes(value)) or self._state.is_changed(value):
            return value
        entries, accesses = value if is_mapping else getattr(value, "__dict__", {}), bytecode.parts_read(code, variable)
        if not accesses or not all(
            kind == "item" if is_mapping else kind != "item" and key in entries for kind, key in accesses
        ):
            return value
        keys = {key for _, key in accesses if not self._state.is_rebound(value, key)} - self._state.attributes(
            type(value)
        )
        return {key: entries[key] for key in keys if key in entries}

    def _array(self, value: Any) -> Iterator[str]:
        yield f"{value.dtype} {tuple(value.shape)}"
        if isinstance(value, torch.Tensor):
            if value.is_meta or value.is_quantized or value.layout is not torch.strided:
                return
            value = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        yield self.of(value.tolist()) if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()

    def _function(self, function: FunctionType) -> Iterator[str]:
        code, namespace, label = function.__code__, function.__globals__, function.__code__.co_qualname
        if isinstance(spec := vars(function).get("loss_spec"), LossSpec):
            yield f"{spec.scope} {spec.per}"
        if not self._users.has_globals(namespace):
            if "__wrapped__" in vars(function):
                yield self.of(vars(function)["__wrapped__"])
            elif not str(namespace.get("__name__")).startswith("chatflow."):  # a library made it from the user's values
                yield from self._closure(function, label)
            return
        self.functions.append(function)
        self._names |= (used := bytecode.names_used(code))
        described = [inspect.cleandoc(function.__doc__ or ""), _annotations(function)] if self._docstrings else []
        yield self._part(f"the code of {label}", _digest([bytecode.listing(code), *described]))
        for name, value in sorted(defaults(function).items(), key=lambda item: item[0]):
            yield self._variable(f"the default of {name} in {label}", None, name, value, used)
        yield from self._closure(function, label)
        yield from self._globals(namespace, bytecode.globals_read(code), used, (), code)
        yield from self._attributes(function, vars(function), label)
        for imported, taken in bytecode.imports(code):
            for file in self._users.imported_files(imported, taken, namespace.get("__package__")):
                yield self._part(f"the module {imported}", file_digest(file))

    def _closure(self, function: FunctionType, label: str) -> Iterator[str]:
        used = bytecode.names_used(function.__code__)
        namespace, scopes = function.__globals__, label.split("<locals>.")[:-1]
        is_users = self._users.has_globals(namespace)
        for name, cell in cells(function).items():
            try:
                value = cell.cell_contents
            except ValueError:  # it has no value yet
                continue
            for depth in range(len(scopes) if is_users else 0):
                value = self._without_variation(value, namespace, "<locals>.".join([*scopes[: depth + 1], name]))
            yield self._variable(
                f"the value of {name} in {label}", cell, name, self._entries_read(value, function.__code__, name), used
            )

    def _globals(
        self,
        namespace: dict[str, Any],
        names: Iterable[str],
        used: set[str],
        within: tuple[ModuleType, ...],
        code: CodeType | None = None,
    ) -> Iterator[str]:
        for name in names:
            if name not in namespace or name.startswith("__") or self._state.is_changed(value := namespace[name]):
                continue
            value = self._without_variation(value, namespace, name)
            yield self._variable(
                f"the value of {name}", namespace, name, self._entries_read(value, code, name), used, within
            )

    def _without_variation(self, value: Any, namespace: dict[str, Any], name: str) -> Any:
        """`value`, or what stands for it if it differs between processes, as the time does. `name` is qualified."""
        if id(namespace) not in self._variations:
            self._variations[id(namespace)] = variations(namespace)
        if not (variation := self._variations[id(namespace)].get(name)) or self._state.is_changed(value):
            return value
        if variation.source == IN_SET_ORDER:
            return _unordered(value)
        if "." in name:  # its expression may read arguments, which are gone, so a larger object counts as it is
            return variation.source if isinstance(value, str | Number | date | PurePath) else value
        read = {each: namespace.get(each) for each in variation.reads if not self._state.is_rebound(namespace, each)}
        given = {each: part for each, part in read.items() if isinstance(part, str | Number | type | FunctionType)}
        return variation.source, given

    def _variable(
        self, label: str, holder: Any, name: str, value: Any, used: set[str], within: tuple[ModuleType, ...] = ()
    ) -> str:
        """The text of the variable `name` of `holder`, which a refusal calls `label`.

        Of a module of the user's, only the `used` names count. `within` are the modules that have led to it.
        """
        if self._state.is_rebound(holder, name):
            return _STATE
        if isinstance(value, ModuleType) and value not in within and self._users.has_module(value):
            return _digest(self._globals(vars(value), sorted(used), used, (*within, value)))
        text = f"{name} {self.of(value, name)}"
        is_definition = getattr(inspect.unwrap(value), "__name__", None) == name if inspect.isroutine(value) else False
        return text if is_definition or isinstance(value, type) else self._part(label, text)

    def _class(self, kind: type) -> Iterator[str]:
        if self._users.has_class(kind):
            yield from map(self.of, kind.__bases__)
            generated = dataclasses.is_dataclass(kind)
            members = {
                name: member
                for name, member in vars(kind).items()
                if not (generated and isinstance(member, FunctionType) and _is_generated(member))
            }
            yield from self._attributes(kind, members, kind.__name__)

    def _instance(self, value: Any) -> Iterator[str]:
        kind = type(value)
        yield self.of(kind)
        attributes = dict(getattr(value, "__dict__", {}))
        for name, slot in (item for base in kind.__mro__ for item in vars(base).items()):
            if inspect.ismemberdescriptor(slot) and not name.startswith("__"):
                with suppress(AttributeError):
                    attributes[name] = slot.__get__(value)
        bases = [base.__module__.partition(".")[0] for base in kind.__mro__[1:] if not self._users.has_class(base)]
        if self._users.has_class(kind) and not set(bases) <= {*_PLAIN_BASES}:  # a library's base class adds its own
            attributes = {name: each for name, each in attributes.items() if name in self._names}
        if isinstance(value, torch.nn.Module):
            yield self.of(dict(value.named_parameters()))
        yield from self._attributes(value, attributes, kind.__name__)

    def _attributes(self, holder: Any, attributes: Mapping[str, Any], owner: str) -> Iterator[str]:
        kind = holder if isinstance(holder, type) else type(holder)
        changed = self._state.attributes(kind)
        for name, value in sorted(attributes.items(), key=lambda item: item[0]):
            is_pythons = name.startswith(("__", "_abc_")) and not isinstance(value, FunctionType)
            is_cached = isinstance(inspect.getattr_static(kind, name, None), functools.cached_property)
            is_state = name in changed or (is_cached and holder is not kind) or self._state.is_rebound(holder, name)
            if not (is_pythons or is_state or name in ("loss_spec", "method_spec")):
                for base in filter(self._users.has_class, kind.__mro__):
                    if module := sys.modules.get(base.__module__):
                        value = self._without_variation(value, vars(module), f"{base.__qualname__}.{name}")
                yield self._variable(f"the value of {owner}.{name}", holder, name, value, set())

    def _part(self, label: str, text: str) -> str:
        self.parts.setdefault(label, []).append(text)
        return text


def _wrapped(value: Any) -> list[Any]:
    """What counts of an object of Python's own, of a table, or of a library's wrapper around a function."""
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property | functools.cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if type(value).__name__ in ("DataFrame", "Series") and type(value).__module__.startswith("pandas"):
        return [value.to_dict()]
    if isinstance(value, Template):
        return [value.template]
    if isinstance(value, PurePath):
        return [value.name]
    if inspect.isbuiltin(value):  # as `TEMPLATE.format` or `PATTERN.search`
        return [value.__self__] if isinstance(value.__self__, str | dict | re.Pattern | set | frozenset) else []
    wrapped = inspect.getattr_static(value, "__wrapped__", None)
    return [wrapped] if callable(wrapped) else []


def _unordered(value: Any) -> Any:
    """What does not depend on the order of the set that `value` was made from."""
    if isinstance(value, re.Pattern):
        value = value.pattern
    return sorted(value, key=repr) if isinstance(value, list | tuple | str) else value


def _name(value: Any) -> str:
    """Without its module, since a script's is `__main__` only while it is run, and libraries move their classes."""
    named = isinstance(value, type | ModuleType | np.ufunc) or inspect.isroutine(value)
    return str(getattr(value, "__name__", "")) if named else type(value).__name__


def _annotations(function: FunctionType) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(function.__annotations__))


def _is_generated(method: FunctionType) -> bool:
    """Whether `dataclass` wrote it."""
    return "__create_fn__" in inspect.unwrap(method).__code__.co_qualname


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="surrogatepass")).hexdigest()[:12]
