"""Reads from a function's bytecode what it does, which names it reads, and which of their values it changes.

The source would not serve: a function that was typed at a prompt has none, and a file may have been edited since it
was imported.
"""

import bisect
import dis
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, Literal

# Instructions that are left out, since they depend on a function's layout, or on what else was compiled with it.
_SILENT = {"NOP", "EXTENDED_ARG", "RESUME", "PUSH_NULL", "PRECALL", "CACHE", "NOT_TAKEN"}
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_STORES = {"STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
_CHANGING_METHODS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "insert", "move_to_end", "pop"),
    *("popitem", "popleft", "remove", "reverse", "rotate", "setdefault", "sort", "subtract", "update"),
}

Access = tuple[Literal["attribute", "item"], Any]
"""One link of a chain such as `a.b["c"]`: an attribute's name, or a constant key."""


@dataclass(frozen=True)
class Write:
    """A place that code changes: a variable, and the attributes and constant keys that lead on from it."""

    variable: str
    is_global: bool
    accesses: tuple[Access, ...]
    rebinds: bool
    """Whether the place gets another object. Otherwise the object that is there is changed."""


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def listing(code: CodeType) -> str:
    """The instructions as a text that is free of file names, line numbers, docstrings and hash order."""
    kept = _instructions(code)
    offsets = [each.offset for each in kept]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    lines = [repr(arguments)]
    for each in kept:
        jumps = each.opcode in dis.hasjrel or each.opcode in dis.hasjabs
        argument = bisect.bisect_left(offsets, each.argval) if jumps else each.argval
        if each.arg is not None and each.opcode in dis.hasconst:
            argument = code.co_consts[each.arg]
        lines.append(f"{each.opname.replace('LOAD_METHOD', 'LOAD_ATTR')} {_constant(argument)}")
    return "\n".join(lines)


def globals_read(code: CodeType) -> list[str]:
    loads = (each for part in nested(code) for each in dis.get_instructions(part) if each.opname in _GLOBAL_LOADS)
    return sorted({each.argval for each in loads})


def parts_read(code: CodeType, variable: str) -> set[Access] | None:
    """The attributes and constant keys through which alone the code uses a variable. None if it uses all of it."""
    accesses: set[Access] = set()
    for part in nested(code):
        kept = _instructions(part)
        for at, each in enumerate(kept):
            if each.opname not in (*_GLOBAL_LOADS, "LOAD_DEREF", "LOAD_CLASSDEREF") or each.argval != variable:
                continue
            first, second, third = (kept[min(at + ahead, len(kept) - 1)] for ahead in (1, 2, 3))
            if first.opname == "LOAD_CONST" and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"):
                accesses.add(("item", first.argval))
            elif first.opname not in _ATTRIBUTE_LOADS:
                return None
            elif first.argval == "get" and second.opname == "LOAD_CONST" and _call_follows(third, kept[at + 4 :]):
                accesses.add(("item", second.argval))
            else:
                accesses.add(("attribute", first.argval))
    return accesses or None


def _call_follows(following: dis.Instruction, rest: list[dis.Instruction]) -> bool:
    """Whether a call follows, with at most a constant before it."""
    call = rest[0] if following.opname == "LOAD_CONST" and rest else following
    return call.opname == "CALL"


def names_used(code: CodeType) -> set[str]:
    """Every global, attribute and text in the code, any of which it may look up on an object."""
    return {name for part in nested(code) for name in (*part.co_names, *part.co_consts) if isinstance(name, str)}


def imports(code: CodeType) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each module that the code imports, with any dots before it, and the names that it takes from it."""
    for part in nested(code):
        kept = _instructions(part)
        for level, names, each in zip(kept, kept[1:], kept[2:], strict=False):
            if each.opname == "IMPORT_NAME":
                yield "." * level.argval + each.argval, names.argval or ()


def writes(code: CodeType) -> Iterator[Write]:
    """The writes that can be seen in the code itself, which leaves out those through another name for an object."""
    for part in nested(code):
        # The instructions of `a.b[c].d` that load `a`, and each access on from it, all begin at the same column.
        chains: dict[Any, tuple[str, bool, list[Access | None]]] = {}
        previous = None
        for each in dis.get_instructions(part):
            name, start = each.opname, each.positions and (each.positions.lineno, each.positions.col_offset)
            if name in _SILENT or name == "COPY":
                continue
            if name in ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF"):
                yield Write(each.argval, name.endswith("GLOBAL"), (), rebinds=True)
            elif name in (*_GLOBAL_LOADS, "LOAD_DEREF") or name.startswith("LOAD_FAST"):
                variable = each.argval[0] if isinstance(each.argval, tuple) else each.argval
                chains[start] = variable, name in _GLOBAL_LOADS, []
            elif start in chains:
                yield from _continued(*chains[start], each, previous)
            previous = each


def _continued(
    variable: str,
    is_global: bool,
    accesses: list[Access | None],
    each: dis.Instruction,
    previous: dis.Instruction | None,
) -> Iterator[Write]:
    """Adds an instruction to the `accesses` from a variable, in which None is a key that is not a constant."""
    changes = each.opname in _ATTRIBUTE_LOADS and each.argval in _CHANGING_METHODS
    access: Access | None = None
    if each.opname.endswith(("_ATTR", "_METHOD")):
        access = "attribute", each.argval
    elif not (each.opname.endswith("SUBSCR") or each.opname in _STORES or each.argrepr == "[]"):
        return
    elif previous and previous.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
        access = "item", previous.argval
    if each.opname in _STORES or changes:
        was_read = previous and previous.opname == "SWAP"  # as in `a[0] += 1`
        path = accesses if changes or was_read else [*accesses, access]
        known = path[: path.index(None)] if None in path else path
        yield Write(variable, is_global, tuple(filter(None, known)), rebinds=not changes and known == path)
    else:
        accesses.append(access)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in _SILENT]


def _constant(value: Any) -> str:
    if isinstance(value, CodeType):
        return f"({listing(value)})"
    if isinstance(value, tuple | frozenset):
        items = list(map(_constant, value))
        return f"({', '.join(items if isinstance(value, tuple) else sorted(items))})"
    return hex(value) if type(value) is int else repr(value)
