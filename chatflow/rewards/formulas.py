"""Whether two pieces of LaTeX have the same value, by math-verify."""

import functools
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from chatflow.rewards.main_thread import may_limit_time

_SECONDS = 5  # for one parse or comparison: sympy can take for ever on 9^{9^{9^9}}
_SMALL = 1e-3  # math-verify rounds to six decimal places, so below this a number has too few digits left
_SMALL_TOLERANCE = 5e-6  # relative
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)")
_DATE = re.compile(r"(\d{4})-(\d\d?)-(\d\d?)")  # to math-verify, a subtraction
_IN_BASE = re.compile(r"(\d+)_\{?(\d+)\}?")  # math-verify drops the base
_GROUPED = re.compile(r"(?:^|(?<==)) ?[-+]?[1-9]\d{0,2}([, ])\d{3}(?:\1\d{3})*(?=(?:\.\d+)?(?:e\d+)?$)")
_SCIENTIFIC = re.compile(
    r"(?<![\w.^/}])(\d+\.?\d*|\.\d+)"
    r"(?:[eE]([-+]?\d{1,3})| ?(?:\\times|\\cdot|[*x]) ?10 ?\^ ?(?:[{(]([-+]?\d{1,3})[})]|([-+]?\d{1,3})))(?![\d.^!])"
)


def tidy(latex: str) -> str:
    """`latex` with its numbers written out: no separators between thousands, and no scientific notation."""
    latex = _GROUPED.sub(lambda found: found[0].replace(found[1], ""), latex)
    latex = _SCIENTIFIC.sub(lambda found: f"{Decimal(f'{found[1]}e{found[2] or found[3] or found[4]}'):f}", latex)
    latex = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", latex)
    # math-verify would read both "41 42" and "41(42)" as a mixed number, and add them up.
    latex = re.sub(r"(?<![\w\\^{.])(\d[\d.]*) *(?=\(\d+\))", r"\1 \\cdot ", latex)
    return re.sub(r"(?<![\w\\^{.])(\d[\d.]*) +(?=\d)", r"\1, ", latex)


def is_readable(latex: str) -> bool:
    return bool(_NUMBER.fullmatch(latex := tidy(latex))) or _parse(latex) is not None


def are_equal(given: str, wanted: str) -> bool:
    if "=" not in wanted and not re.search(r"[,;<>]|\\pm", re.sub(r"(?<=\d),(?=\d{3})", "", given)):
        given = given.rpartition("=")[2].strip()  # the result of a calculation
    if _are_equal(tidy(given), tidy(wanted)):
        return True
    # In 2e-1, the e may also be Euler's number.
    return bool(re.search(r"\de[-+]\d(?!\d)", f"{given} {wanted}")) and _are_equal(given, wanted)


def _are_equal(given: str, wanted: str) -> bool:
    if given.replace(" ", "") == wanted.replace(" ", ""):
        return True
    for notation in (_DATE, _IN_BASE):
        if (one := notation.fullmatch(given)) and (other := notation.fullmatch(wanted)):
            return [*map(Decimal, one.groups())] == [*map(Decimal, other.groups())]
    if _NUMBER.fullmatch(given) and _NUMBER.fullmatch(wanted):
        same = Decimal(given) == Decimal(wanted)
        if same or "." not in given + wanted:
            return same
    import math_verify

    ours, theirs = _parse(given), _parse(wanted)
    if ours is None or theirs is None or not math_verify.verify(theirs, ours, timeout_seconds=_seconds()):
        return False
    return _small_numbers_agree(ours, theirs)


@functools.lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    """A sympy object, or None."""
    import math_verify

    # Units are gone by now. math-verify would take the c of "x + c" for one.
    normalisation = math_verify.LatexNormalizationConfig(units=False, malformed_operators=True, nits=True)
    parsed = math_verify.parse(
        f"${latex}$",
        [math_verify.LatexExtractionConfig(boxed_match_priority=-1, normalization_config=normalisation)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=_seconds(),
    )
    return parsed[0] if parsed else None


def _small_numbers_agree(one: Any, other: Any) -> bool:
    """Whether each small number on one side is on the other too. To math-verify, 1e-7, 2e-7 and 0 are the same."""
    from math_verify import errors, utils

    def compare() -> bool:
        ours, theirs = list(_numbers(one)), list(_numbers(other))
        return all(
            any(abs(number - each) <= _SMALL_TOLERANCE * abs(number) for each in others)
            for numbers, others in ((ours, theirs), (theirs, ours))
            for number in numbers
            if others and 0 < abs(number) < _SMALL
        )

    try:
        return bool(utils.timeout(_seconds())(compare)())
    except errors.TimeoutException:
        return False
    except (TypeError, ValueError, ArithmeticError):  # sympy cannot evaluate it, so math-verify's verdict stands
        return True


def _numbers(parsed: Any) -> Iterator[Any]:
    """The value of a number, or those of the numbers in a set, tuple, interval, matrix or equation."""
    import sympy

    if isinstance(parsed, sympy.MatrixBase):
        for element in parsed.flat():
            yield from _numbers(element)
    elif not isinstance(parsed, sympy.Expr):
        for part in getattr(parsed, "args", ()):
            yield from _numbers(part)
    elif parsed.is_number and (value := parsed.doit().evalf(30)).is_finite:
        yield value if value.is_comparable and getattr(value, "_prec", 2) > 1 else sympy.S.Zero  # no digit is known


def _seconds() -> int | None:
    return _SECONDS if may_limit_time() else None
