"""The built-in `math` reward: whether a completion's final answer equals the reference.

`answers` finds the answer and `quantities` takes its words away. Words and choices are compared here as text, and
formulas by `formulas`.
"""

import ast
import functools
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from chatflow.rewards import english, formulas
from chatflow.rewards.answers import MAX_LENGTH, Answer, final_answers, marked_answers
from chatflow.rewards.quantities import Quantity, plain, quantities

_MAX_WORDS = 5  # of a reference in words; a longer one is a remark or an explanation
_PLACEHOLDER = re.compile(r"(?i)n/a|nan|null|proof|notfound|todo|tbd|see .*")
_CHOICE = re.compile(
    r"(?:(?i:option|choice) )?(?:\( ?([A-Ja-j]) ?\)|([A-Ja-j])(?:\)|$)|([A-J])(?:[.:,]| -| (?=\()))(.*)"
)
_OTHER_CHOICE = re.compile(rf"(?i:\b(?:{'|'.join(sorted(english.HEDGES))}|and)\b.*)\b[A-J]\b|\b[A-J][.):]|^\W*[A-J]\b")


@dataclass(frozen=True)
class _Reference:
    """One accepted answer. It is words or quantities, and may have the letter of a choice with them or alone."""

    words: frozenset[str] = frozenset()
    quantities: tuple[Quantity, ...] = ()
    choice: str | None = None
    is_guess: bool = False  # the last number of a worked solution that marks no answer


def math(solution_str: str, ground_truth: Any) -> float | None:
    """1 or 0, or None if the reference holds no answer. A list of references accepts any of them."""
    references = [found for text in _texts(ground_truth) if (found := _read_reference(text))]
    if not references:
        return None
    return float(any(_is_right(solution_str, reference) for reference in references))


def reference_problem(ground_truth: Any, *, parse: bool) -> str | None:
    """A warning if `math` cannot read this reference. `parse` also tries its LaTeX, which takes milliseconds."""
    references = [_read_reference(text) for text in _texts(ground_truth)]
    shown = repr(ground_truth) if len(repr(ground_truth)) <= 80 else f"{ground_truth!r:.77}..."
    advice = r"Give the answer alone, in \boxed{} or after ####."
    if not any(references):
        return f"cannot read the reference {shown}, so that row's samples are unscored. {advice}"
    for reference in references:
        if reference is None:
            return f"cannot read one of the references {shown}, and accepts only the others. {advice}"
        if reference.is_guess:
            return f"finds no marked answer in the reference {shown}, and takes its last number. {advice}"
        if parse and not all(formulas.is_readable(each.value) for each in reference.quantities):
            return f"cannot read the reference {shown} as mathematics, and accepts only the same text. Check its LaTeX."
    return None


def _texts(ground_truth: Any) -> list[str]:
    value = ground_truth.tolist() if hasattr(ground_truth, "tolist") else ground_truth
    if isinstance(value, str) and re.fullmatch(r"""\[(['"])[^\\]{0,2000}\1\]""", value):  # a list in a table's cell
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value)
    values = value if isinstance(value, list | tuple) else [value]
    return ["" if each is None or isinstance(each, dict) else str(each) for each in values]


@functools.lru_cache(maxsize=4096)
def _read_reference(text: str) -> _Reference | None:
    if number := re.fullmatch(r"\s*(-?\d[\d,]*(?:\.\d+)?)\s*", text.partition("####")[2] or text):
        return _Reference(quantities=(Quantity(number[1], (), (), "prose"),))  # the usual case, many times faster
    answers = marked_answers(text, in_words=False) or marked_answers(text, in_words=True)
    is_guess = not answers and _is_worked_solution(text)
    answers = answers or (final_answers(text, in_words=False) if is_guess else [Answer(text, "all")])
    written = plain(", ".join(answer.text[: MAX_LENGTH + 1] for answer in answers)).strip(" .")
    braces = re.sub(r"\\.", "", written)
    if len(written) > MAX_LENGTH or _PLACEHOLDER.fullmatch(written) or braces.count("{") != braces.count("}"):
        return None
    choice, rest = _split_choice(answers[0]) if len(answers) == 1 else (None, answers[0])
    if not (len(written) == 1 and written.islower()):  # which may be a variable too, or Euler's number
        answers[0] = rest
    found = [each for answer in answers for each in _answer_quantities(answer, 1)]
    if found and not _is_phrase(written, found):
        return _Reference(quantities=tuple(found), choice=choice, is_guess=is_guess and _count_numbers(text) > 1)
    words = _word_items(answers)
    if any(len(item.split()) > _MAX_WORDS for item in words) or is_guess:
        words = frozenset()
    return _Reference(words, choice=choice) if words or choice else None


def _is_worked_solution(text: str) -> bool:
    prose = re.sub(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+", "", text)
    concludes = re.search(r"(?i)\b(?:so|therefore|thus|hence)\b|[a-z]{3}[.!?]\s+[A-Z\d]", prose)
    return bool(concludes) or sum(map(english.is_word, re.findall(r"[^\W\d_]+", prose))) > 8


def _count_numbers(text: str) -> int:
    return len(re.findall(r"\d[\d,.]*", text))


def _is_phrase(written: str, found: list[Quantity]) -> bool:
    """Whether the quantities are only stray letters among words, as in "vitamin C" or "A and B"."""
    has_words = any(each.before or each.after for each in found) or re.fullmatch(r"[A-Z]{2,}", written)
    return bool(has_words) and all(each.value.isalpha() for each in found)


def _is_right(completion: str, reference: _Reference) -> bool:
    for in_words in [False] * bool(reference.quantities) + [True] * bool(reference.words or reference.choice):
        answers = final_answers(completion, in_words=in_words)
        if not answers or sum(len(answer.text) for answer in answers) > MAX_LENGTH:
            continue
        answers = [_after_verb(answer) if in_words else answer for answer in answers]
        choices, rests = zip(*map(_split_choice, answers), strict=True)
        if reference.choice and any(choices):
            return set(choices) == {reference.choice}
        # A lone letter is a variable or a word here, and a letter before a value is only its label.
        answers = [rest if rest.text else answer for answer, rest in zip(answers, rests, strict=True)]
        if in_words:
            return bool(reference.words) and _word_items(answers) == reference.words
        found = [each for answer in answers for each in _answer_quantities(answer, len(reference.quantities))]
        if (
            found
            and _bounds_agree(found, reference.quantities, answers)
            and _quantities_agree(found, reference.quantities)
        ):
            return True
        if found and any(re.search(r"\d", each.value) for each in found):
            return False
    return False


def _after_verb(answer: Answer) -> Answer:
    """Keeps what follows a sentence's last verb, such as "Monday" of "So the day is Monday"."""
    if answer.part != "end" or english.HEDGES & set(answer.text.lower().split()):
        return answer
    return replace(answer, text=re.split(r"(?:\b(?:is|are|was|be|choose|pick)|'s|:) (?=.*\w)", answer.text)[-1])


def _split_choice(answer: Answer) -> tuple[str | None, Answer]:
    """The letter that begins "(C) 12", and the rest. An answer that names a second letter has none."""
    found = _CHOICE.fullmatch(plain(answer.text).rstrip(" .!"))
    if not found or _OTHER_CHOICE.search(found[4]) or (re.match(r" ?[+*/^=(]\S*$|,", found[4]) and not found[3]):
        return None, answer
    return (found[1] or found[2] or found[3]).upper(), replace(answer, text=found[4].strip())


def _word_items(answers: list[Answer]) -> frozenset[str]:
    """The items of a list in words, without case, punctuation or an article. An "or" stays in its item."""
    text = ", ".join(plain(answer.text) for answer in answers).casefold()
    items = (" ".join(re.findall(r"\w+", item)) for item in re.split(r"[,;&]|\band\b", text))
    return frozenset(re.sub(r"^(?:the|an?|on) (?!or\b)", "", item) for item in items if item)


def _answer_quantities(answer: Answer, expected: int) -> list[Quantity]:
    """The quantities that make up an answer.

    In a sentence they are the `expected` number at its start or end, with any others that are listed with them.
    """
    if (number := english.NUMBERS.get(plain(answer.text).strip(" .").lower())) is not None:
        return [Quantity(str(number), (), (), "prose")]
    found = quantities(answer.text, prose=answer.part != "all")
    if answer.part == "all":
        return found
    found = [each for each in found if not re.search(r"(?:\bnot|n't)(?: be)?$", " ".join(each.before[-2:]))]
    found = [each for each in found if not each.value.isalpha()] or found
    if answer.part == "start":
        end = next((at for at in range(expected, len(found)) if found[at].link == "prose"), len(found))
        found = found[:end]
    else:
        start = next((at for at in range(len(found) - expected, 0, -1) if found[at].link == "prose"), 0)
        found = found[start:]
    return found


def _quantities_agree(given: list[Quantity], wanted: tuple[Quantity, ...]) -> bool:
    if len(wanted) == 1:
        # "120 minutes, or 2 hours" says one thing twice.
        others = [each for each in given[1:] if not ("or" in each.before and _units_differ(each, given[0]))]
        if all(_equal(each, wanted[0]) for each in (given[0], *others)):
            return True
    elif len(given) == len(wanted) and any(each.link != "list" for each in wanted[1:]):
        return all(map(_equal, given, wanted)) or all(
            any(each.after[:1] == other.after[:1] and _equal(each, other) for each in given) for other in wanted
        )
    if len(given) == len(wanted) == 1:
        return False
    listed = ", ".join(formulas.tidy(each.value) for each in wanted)
    if len(given) == 1:  # a list is wanted, so 100,200 is two numbers
        return formulas.are_equal(given[0].value, listed) or formulas.are_equal(
            given[0].value.replace(",", ", "), listed
        )
    return formulas.are_equal(", ".join(formulas.tidy(each.value) for each in given), listed)


def _bounds_agree(given: list[Quantity], wanted: tuple[Quantity, ...], answers: list[Answer]) -> bool:
    # "So she needs at least 5 boxes" is how a sentence gives the answer 5.
    ends_a_sentence = answers[0].part == "end" and given[0].before[-2:-1] == ("at",)
    return _bounds(given) == _bounds(wanted) or (ends_a_sentence and not _bounds(wanted))


def _bounds(side: list[Quantity] | tuple[Quantity, ...]) -> set[str]:
    """The words by which "at least 5" and "5 or more" differ from 5."""
    before, after = side[0].before[-2:], side[-1].after
    return {
        *(before if before and before[-1] in english.BOUNDS else ()),
        *({"or"} & set(after[:2]) if "so" not in after else ()),
    }


def _units_differ(one: Quantity, other: Quantity) -> bool:
    return bool(one.unit and other.unit and one.unit != other.unit)


def _words_differ(one: Quantity, other: Quantity) -> bool:
    ours, theirs = ({*each.before[-2:], *each.after[:3]} for each in (one, other))
    return any(ours & words and theirs & words and not ours & theirs & words for words in english.ALTERNATIVES)


def _equal(given: Quantity, wanted: Quantity) -> bool:
    if _units_differ(given, wanted) or _words_differ(given, wanted):
        return False
    return formulas.are_equal(given.value, wanted.value)
