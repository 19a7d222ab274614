"""Separates the mathematics in an answer from its words: "about $5 million or 6 km" has two quantities.

math-verify does this badly. It reads "8 and 27" as 27, "no" as n times o, and the "ab" of 2ab as a unit.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from chatflow.rewards import english

Link = Literal["list", "compound", "prose"]
"""How a quantity follows the one before: as in "2 or 3", as in "2 hours 3 minutes", or after other words."""

_IN_TEXT = "\0"  # put before a word that stood in \text{}
_FACTORIAL = "\1"  # stands for a "!" inside LaTeX's delimiters, which ends no sentence
_CHARACTERS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u00d7": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty "}
    | {"²": "^2", "³": "^3", "°": r"^\circ ", "≈": "=", "\u2019": "'", "~": " ", "\uff0c": ",", "。": ". "}
    | {"½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}"}
    | dict.fromkeys(f'€£¥₹₽₩`"“”{_IN_TEXT}{_FACTORIAL}', "")
)
_MARKUP: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"<<[^<>]*>>", ""),  # GSM8K's calculator
    (r" != ", r" \\neq "),
    (r"\\varnothing|∅", r"\\emptyset "),
    (r"\\(?:text)?color ?\{\w+\}|<\|(?:begin|end)_of_box\|>", " "),
    (r"(?<![\d.])(\d{0,20})\.(\d{0,20})\\overline ?\{(\d{1,50})\}", lambda found: _repeating(*found.groups())),
    (r"(?<!\\)!(?=\$| ?\\[)\]])", _FACTORIAL),
    (r"(?:(?<=[\d)])|(?<=\b[a-z]))\*\*(?=[\d(]|-\d)", "^"),
    (r"\*\*|\\?\$|(?<!\\)\\[()\[\]]|\\!|\\(?:displaystyle|left|right|rm|bf)(?![a-zA-Z])", ""),
    (r"\{,\}", ","),
    (r"(?<!\\)\\[,;: ]|\\q?quad|\s", " "),
    (r"\\approx|& ?=", "="),
    (r"(?<=\d) \\?& (?=\d+$)", " and "),
    (r"(?<=\\circ)\}? ?[CF]\b", lambda found: found[0][:-1]),
    (r"√ ?(\d+|\w)?", lambda found: rf"\sqrt{{{found[1]}}}" if found[1] else "sqrt"),
    (r"(?i)(?<![a-z])([ap])\.m\b\.?", r"\1m"),
    (r"\\(?:boxed|fbox|mathbf|boldsymbol|mathit|underline) ?\{([^{}]*)\}|\\mathrm\{([eid])\}", r" \1\2 "),
    (r"\\boxed(?! ?\{)", " "),
    (r" +", " "),
]
_TEXT = re.compile(r"(?<!_)(?<!_\{)\\(?:text[a-z]*|mbox|mathrm) ?\{([^{}]*)\}")
_LETTERS = r"[^\W\d_]+(?:'[a-z]+)?"
_TOKEN = re.compile(
    rf"\\begin\{{.*\\end\{{\w+\*?\}}|\\[a-zA-Z]+|\\.|\d+(?:\.\d+)?[eE][-+]?\d+|_\w|(?P<letters>{_IN_TEXT}?{_LETTERS})|."
)
_FUNCTIONS = {name: rf"\{name} " for name in ("pi", "sin", "cos", "tan", "log", "ln", "exp")} | {
    "sqrt": " sqrt",
    "inf": r"\infty ",
    "infinity": r"\infty ",
    "percent": r"\%",
}
_CALLED = re.compile(r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|floor|ceil|min|max|gcd|lcm")
"""Functions if a bracket follows at once. Otherwise some of them are words or units."""
_ENDS_IN_NUMBER = re.compile(r"(?:^|[=,:]) ?-?(?:[\d.,/]+|\d*(?:\\[a-z]+(?:\{\d+\})+)) ?$")
_AFTER_A_UNIT = re.compile(r"(?:\^\{?-?\d\}?)?(?:/[a-z]|[.,;) ]*$|[.,;]? \0?[a-z]{2})")
_POWER = re.compile(r"^ ?\^(?:\{-?\d\}|-?\d)")


@dataclass(frozen=True)
class Quantity:
    """A piece of LaTeX, and the lower-case words on each side of it."""

    value: str
    before: tuple[str, ...]
    after: tuple[str, ...]
    link: Link

    @property
    def unit(self) -> str | None:
        """The standard name of the unit that follows it, if that is a well-known one."""
        return english.UNITS.get(self.after[0]) if self.after else None


def plain(text: str) -> str:
    """`text` without Markdown, currency signs, LaTeX's delimiters and spacing, and `\\text{}`."""
    return " ".join(_without_markup(text).replace(_IN_TEXT, "").replace(_FACTORIAL, "!").split())


def quantities(text: str, *, prose: bool) -> list[Quantity]:
    """The quantities of `text`, in order. In `prose`, "!" is no factorial and a bracket after a space is an aside."""
    found: list[Quantity] = []
    words: list[str] = []
    for is_word, segment in _segments(_without_markup(text), prose):
        if is_word:
            words.append(segment.lower())
            continue
        segment = _POWER.sub("", segment) if words else segment  # as in cm^2
        for part in re.split(r": |(?<=\d) (?=\(.*\d)", segment) if prose else [segment]:
            if part.lstrip().startswith("="):  # "3 apples + 4 apples = 7"
                found, words, part = [], [], part.lstrip()[1:]
            if not (value := _trimmed(part, prose)):
                continue
            if found:
                found[-1] = _with_following(found[-1], words)
            if words[-1:] in (["negative"], ["minus"]):
                value, words = f"-{value}", words[:-1]
            found.append(Quantity(value, tuple(words), (), _link(words, value)))
            words = []
    if found:
        found[-1] = _with_following(found[-1], words)
    return [replace(each, link="prose") if each.link == "compound" and not each.unit else each for each in found]


def _without_markup(text: str) -> str:
    text = text.translate(_CHARACTERS)
    for pattern, replacement in _MARKUP:
        text = re.sub(pattern, replacement, text)
    return _TEXT.sub(lambda found: " " + re.sub(rf"(?<![\\\w]){_LETTERS}", _IN_TEXT + r"\g<0>", found[1]), text)


def _repeating(whole: str, fixed: str, repeated: str) -> str:
    """The fraction that a repeating decimal stands for."""
    numerator = int(whole + fixed + repeated) - int(whole + fixed or "0")
    return rf"\frac{{{numerator}}}{{{'9' * len(repeated)}{'0' * len(fixed)}}}"


def _segments(text: str, prose: bool) -> list[tuple[bool, str]]:
    """Each word with True, and the mathematics between words with False."""
    segments: list[tuple[bool, str]] = []
    latex, depth = "", 0
    for token in _TOKEN.finditer(text):
        written = token[0].lstrip(_IN_TEXT)
        if token["letters"] and written.lower() in _FUNCTIONS:
            written = _FUNCTIONS[written.lower()]
        elif _CALLED.fullmatch(written) and text.startswith("(", token.end()):
            written = rf"\{written}"
        elif token["letters"] and not depth and _is_word(token, latex, bool(segments), prose):
            segments += [(False, latex), (True, written)]
            latex = ""
            continue
        depth = max(depth + (written == "{") - (written == "}"), 0)
        latex += written
    return [*segments, (False, latex)]


def _is_word(token: re.Match[str], latex: str, after_word: bool, prose: bool) -> bool:
    """Whether these letters are a word, and not variables. `latex` is what has come since the last word."""
    letters, rest = token[0].lstrip(_IN_TEXT), token.string[token.end() : token.end() + 12]
    if token[0].startswith(_IN_TEXT):
        return len(letters) > 1 or after_word or bool(latex.strip())
    if after_word and latex in ("/", "-", "'"):  # km/h, t-shirt
        return True
    follows_number, is_attached = _ENDS_IN_NUMBER.search(re.sub(" +", " ", latex[-40:])), latex[-1:].isalnum()
    if len(letters) == 1 and follows_number and letters in english.UNIT_LETTERS and _AFTER_A_UNIT.match(rest):
        return not is_attached or (letters in "mg" and not rest.startswith("^"))
    if len(letters) == 1 and letters.isascii():
        return prose and letters in "aAI" and bool(re.match(r" (?!and |or )(?:\d|[a-z]{2})", rest)) and not is_attached
    if follows_number and (letters.lower() in english.UNITS or letters in ("st", "nd", "rd", "th")):
        return True
    if re.search(r"(?:[\d}]|\\pi) +$", latex[-40:]) and (
        letters in english.UNITS or not letters.islower()
    ):  # 3 kg, 8 GB
        return True
    if latex[-1:].isdigit() and letters.isascii() and len(letters) < 5:  # 3xyz
        return False
    return english.is_word(letters)


def _trimmed(latex: str, prose: bool) -> str:
    """`latex` without the punctuation of the sentence around it, or nothing if it holds no value."""
    latex = re.sub(r"^(?:[\s,;:!?*/#>)]|\.(?!\d))+", "", latex).rstrip(" ,;:.?/-(" + ("!*" if prose else ""))
    if latex.startswith("(") and not re.search(r"[)\]]", latex):
        latex = latex[1:]
    if latex.endswith(")") and not re.search(r"[(\[]", latex):
        latex = latex[:-1]
    return latex.strip().replace(_FACTORIAL, "!") if re.search(r"\w", latex) else ""


def _with_following(quantity: Quantity, words: list[str]) -> Quantity:
    if words and words[0] in english.SCALES:
        return replace(quantity, value=f"{quantity.value}e{english.SCALES[words[0]]}", after=tuple(words[1:]))
    return replace(quantity, after=tuple(words))


def _link(words: list[str], value: str) -> Link:
    if re.match(r"[^=a-z]*=", value):  # the end of a calculation
        return "prose"
    if words == ["and"] or (len(words) < 7 and english.HEDGES & set(words)):
        return "list"
    return "compound" if words and words[0] in english.UNITS and words[1:] in ([], ["and"]) else "prose"
