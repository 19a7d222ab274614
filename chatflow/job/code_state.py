"""Works out which of the values that a user's code reads are its own state, such as counters and caches."""

import inspect
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from chatflow.job.bytecode import Write, writes

_CONTAINERS = (dict, list, set, deque, bytearray, np.ndarray, torch.Tensor)
_ABSENT = object()


class CodeState:
    """The places that some functions write to. Their values change as the code runs, so a digest leaves them out."""

    def __init__(self, functions: Iterable[FunctionType] = ()) -> None:
        self._objects: set[int] = set()  # the containers that are changed
        self._places: set[tuple[int, Any]] = set()  # a holder, and the key or attribute that gets other objects
        self._of_instances: dict[str, set[str]] = {}  # the attributes that each class's methods change
        for function in functions:
            for write in writes(function.__code__):
                self._add(function, write)

    def is_changed(self, value: Any) -> bool:
        return id(value) in self._objects

    def is_rebound(self, holder: Any, key: Any) -> bool:
        return (id(holder), key) in self._places

    def attributes(self, kind: type) -> set[str]:
        """The attributes of a class or of its instances that a method changes after the instance was made."""
        return {name for base in kind.__mro__ for name in self._of_instances.get(base.__qualname__, ())}

    def _add(self, function: FunctionType, write: Write) -> None:
        holder, key, value = _variable(function, write)
        if value is _ABSENT and write.accesses:
            return self._add_of_instance(function, write)
        for kind, name in write.accesses:
            holder, key = vars(value) if isinstance(value, ModuleType) else value, name
            if kind == "attribute":
                value = inspect.getattr_static(value, name, _ABSENT)
            elif isinstance(value, dict):
                value = dict.get(value, name, _ABSENT)
            elif isinstance(value, _CONTAINERS):
                return self._objects.add(id(value))
            else:
                return None
        if write.rebinds:
            self._places.add((id(holder), key))
        elif isinstance(value, _CONTAINERS):
            self._objects.add(id(value))

    def _add_of_instance(self, function: FunctionType, write: Write) -> None:
        code = function.__code__
        owner, _, method = code.co_qualname.rpartition(".")
        on_self = write.variable in ("type", *code.co_varnames[: min(code.co_argcount, 1)])
        names = [name for kind, name in write.accesses if kind == "attribute" and name != "__class__"]
        on_class = write.variable == "type" or write.accesses[0][1] == "__class__"
        if on_self and names and (on_class or method not in ("__init__", "__post_init__")):
            self._of_instances.setdefault(owner, set()).add(names[0])


def cells(function: FunctionType) -> Mapping[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def defaults(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(positional) | (function.__kwdefaults__ or {})


def _variable(function: FunctionType, write: Write) -> tuple[Any, Any, Any]:
    """Where the variable of a write is held, under which key, and its value if that outlives a call."""
    name = write.variable
    if write.is_global:
        return function.__globals__, name, function.__globals__.get(name, _ABSENT)
    if (cell := cells(function).get(name)) is not None:
        with suppress(ValueError):  # an empty cell
            return cell, name, cell.cell_contents
        return cell, name, _ABSENT
    return None, name, defaults(function).get(name, _ABSENT) if write.accesses or not write.rebinds else _ABSENT
