"""Seeded damage to values and to bytes, for the tests that fuzz a reader. `CHATFLOW_FUZZ` multiplies their cases."""

import copy
import math
import os
import random

ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 2.0, 0.5, 10**9, 10**30, 1e308, math.inf, math.nan),
    *("", " ", "x", "0", "²", "\n", "\x00", "\ud800", "\ufdd0", "é" * 300, "~x", "*", "[", "{}", "{a}", "a.b", "a://["),
    *(
        "null",
        "[1]",
        "[{}]",
        "{1: 2}",
        "[{1, 2}]",
        "[(1, b'x')]",
        '{"a": 1}',
        "<|im_end|>",
        "user",
        "assistant",
        "tool",
    ),
    *([], {}, [None], [[]], [{}], ["x"], [1, 2], [["a", "b"]], {"": None}, {"a": {"b": []}}),
]
ODD_BYTES = [
    *(bytes([byte]) for byte in b"\x00\x1a\x81\xc3\xff\r\n\t \"'\\,;|:=[]{}&*!#%-?.0"),
    *(
        b"\xef\xbb\xbf",
        b"\xff\xfe",
        b"\\ud800",
        b"\\x00",
        b"1e999",
        b"9" * 5000,
        b"[" * 300,
        b"<<: ",
        b"!!int ",
        b"---\n",
    ),
]


def cases(count):
    """A generator of random numbers for each case, with its seed."""
    return ((seed, random.Random(seed)) for seed in range(count * int(os.environ.get("CHATFLOW_FUZZ", "1"))))


def places(value):
    """Each list or mapping inside `value`, once with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(value, rng, names, spell=repr):
    """A copy with a few parts replaced, removed, wrapped, written as text, or added under one of `names`."""
    value = copy.deepcopy(value)
    for _ in range(rng.randint(1, 3)):
        if not (found := list(places(value))):
            break
        (holder, key), (other, at), action = rng.choice(found), rng.choice(found), rng.randrange(7)
        new = copy.deepcopy(rng.choice([rng.choice(ODD_VALUES), rng.choice(ODD_VALUES), other[at]]))
        if action == 0:
            del holder[key]
        elif action == 1:
            holder[key] = rng.choice([[holder[key]], repr(holder[key]), spell(holder[key])])
        elif action < 5 and isinstance(holder, dict):
            holder[rng.choice(names)] = holder.pop(key) if action == 2 else new
        else:
            holder[key] = new
    return value


def damaged(data, rng):
    """`data` with a few bytes changed, put in, taken out or repeated, or with its end cut off."""
    for _ in range(rng.randint(1, 3)):
        at, size = rng.randrange(len(data) + 1), rng.randint(1, 20)
        before, after = data[:at], data[at:]
        changed = bytes([rng.randrange(256)]) + after[1:]
        inserted = [rng.choice(ODD_BYTES) + after] * 4
        data = before + rng.choice([changed, changed, after[size:], after[:size] + after, b"", *inserted])
    return data
