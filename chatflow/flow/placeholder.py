"""The dummy data that a flow is traced with."""

import dis
import linecache
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from chatflow.flow.graph import BATCH, Ref
from chatflow.records.errors import Refused, suggest

_THIS_PACKAGE = str(Path(__file__).parent)


class FlowError(Refused):
    """A mistake in a flow, shown at the line that made it."""

    def __init__(self, problem: str) -> None:
        file, line = users_line()
        code = linecache.getline(file, line).strip()
        super().__init__(f"{file}:{line}: {problem}" + (f"\n    {code}" if code else ""))


def users_line() -> tuple[str, int]:
    """The innermost line of the call stack that belongs to a flow, not to the tracer."""
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_code.co_filename.startswith((_THIS_PACKAGE, "<frozen"))
        or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _needs_a_value(action: str) -> Any:
    def refuse(self: "Placeholder", *_: Any, **__: Any) -> NoReturn:
        raise FlowError(
            f"{action} needs the value of {self!r}, but a flow is traced once, before there is any data. "
            "Move this into a function marked @cf.op, or use cf.when to limit calls to some steps."
        )

    return refuse


class Placeholder:
    """A node's result while the flow is traced. It can be passed on, unpacked, or have a field selected."""

    def __init__(self, ref: Ref, fields: frozenset[str] | None = None, outputs: int | None = None) -> None:
        self._ref = ref
        self._fields = fields  # None where they are not known before the run
        self._outputs = outputs

    def __getattr__(self, name: str) -> "Placeholder":
        if name.startswith("__"):
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: str | int) -> "Placeholder":
        is_output = isinstance(key, int) and not self._ref.path and 0 <= key < (self._outputs or 0)
        if not isinstance(key, str) and not is_output:
            _needs_a_value("indexing")(self)
        if self._fields is not None and key not in self._fields:
            raise FlowError(f'{self!r} has no field "{key}"; {suggest(str(key), self._fields)}')
        return Placeholder(Ref(self._ref.node, (*self._ref.path, key)))

    def __contains__(self, name: object) -> bool:
        """`"margin" in batch` says whether the training data has that column."""
        if self._ref != Ref(BATCH):
            _needs_a_value("`in`")(self)
        return name in (self._fields or ())

    def __iter__(self) -> Iterator["Placeholder"]:
        # `a, b = x` and `for a in x` both arrive here. Only the caller's opcode tells them apart.
        caller = sys._getframe(1)
        running = next(i for i in dis.get_instructions(caller.f_code) if i.offset == caller.f_lasti)
        if running.opname != "UNPACK_SEQUENCE" or self._ref.path:
            _needs_a_value("iteration")(self)
        if self._outputs not in (None, running.argval):
            raise FlowError(f"{self!r} has {self._outputs} result(s), which cannot fill {running.argval} names")
        return iter([Placeholder(Ref(self._ref.node, (index,))) for index in range(running.argval)])

    def __repr__(self) -> str:
        return "`" + ".".join([self._ref.node, *map(str, self._ref.path)]) + "`"

    __hash__ = object.__hash__
    __bool__ = _needs_a_value("`if`")
    __len__ = _needs_a_value("`len`")
    __call__ = _needs_a_value("a method call")
    __float__ = __int__ = __index__ = __array__ = __round__ = _needs_a_value("conversion")
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _needs_a_value("comparison")
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _needs_a_value("arithmetic")
    __truediv__ = __rtruediv__ = __pow__ = __neg__ = __abs__ = _needs_a_value("arithmetic")
    __format__ = __str__ = _needs_a_value("making text")
    __reduce__ = _needs_a_value("copying or storing")
