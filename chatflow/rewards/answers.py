"""Finds the final answer of a completion or of a worked solution.

The answer is found without looking at the reference's value, so a completion gains nothing by offering several.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from chatflow.rewards import english
from chatflow.rewards.quantities import plain, quantities

MAX_LENGTH = 2000  # characters of one answer
_MAX_MARKS = 50  # of one kind, from the end
_TITLED, _PHRASED, _BOXED, _TAGGED = range(4)  # the priorities of marks; the lowest may be only a heading

_REASONING = re.compile(r"<(/?)(?:think|thinking|reasoning)>|\[(/?)THINK\]")
_TAG = re.compile(r"<(answer|final_answer|solution)>((?:(?!<\1>).)*?)(?:</\1>|\Z)", re.DOTALL | re.IGNORECASE)
_JSON_FIELD = re.compile(
    r""""(?:final[ _]?)?answer" ?: ?("(?:[^"\\]|\\.)*+"|\[[^\[\]]*+\]|[^\s,{}"]+)""", re.IGNORECASE
)
_BRACE = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*((?:(?!####).)*)")
_HEADING = re.compile(r"^[ \t]*#{1,6}[ \t]+(?:\d+(?:\.\d+)*[.):]|Step|Part)[ \t].*", re.MULTILINE)
_PHRASE = re.compile(
    r"(final[ _])?(?:answers?|correct (?:option|choice))\b"
    r"(?:(?: (?:to|for|in) [^\n.:]{1,60}?|,? \w+,?)? (?:is|are|be)\b(?! worth)|[* ]{0,4}[:=\n])|答案[是为]?",
    re.IGNORECASE,
)
_BEFORE_PHRASE_VALUE = re.compile(r"(?:[\s:*\uff1a]|\$\$|\\\[){0,40}")
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[ap]\.m\.)(?<!^[A-J]\.)\*{0,2}\s(?!\\[)\]])|[\n。]")
_EXPLANATION = re.compile(r"\b(?:because|since|which|where|as)\b|, (?:it|he|she|they|there|the|so|not)\b|</")
_HEDGE = rf"\b(?:{'|'.join(sorted(english.HEDGES))})\b"
_SECOND_GUESS = re.compile(
    rf"(?i)[\W_]{{0,12}}(?:text\{{ ?)?{_HEDGE}(?: (?:maybe|perhaps|it|is|could|might|be)\b)*\}}?"
)
_CONCLUSION = re.compile(
    r"(?i)\b(?:wait|actually|but|no|wrong|mistake|correct\w*|instead|so|then|th(?:us|erefore)|hence)\b"
)


@dataclass(frozen=True)
class Answer:
    """The text of a final answer, and the part of it that is meant."""

    text: str
    part: Literal["all", "start", "end"]
    """All of a box, the start of what follows "the answer is", or the end of a sentence."""


@dataclass(frozen=True)
class _Mark:
    """An answer that the text marks as one. Of the marks with the highest priority, the last is final."""

    answer: Answer
    start: int
    end: int
    priority: int


def marked_answers(text: str, *, in_words: bool) -> list[Answer]:
    """The final answer that `text` marks, with any that it offers beside that one.

    `in_words` says that the answer need not be a number or a formula.
    """
    marks = [*_tags(text)] or [
        *_boxes(text),
        *_json_fields(text),
        *_hash_lines(text, in_words),
        *_phrases(text, in_words),
    ]
    if not marks:
        return []
    priority = max(mark.priority for mark in marks)
    marks = sorted((mark for mark in marks if mark.priority == priority), key=lambda mark: mark.start)
    final = [marks.pop()]
    while marks and _are_offered_together(text[marks[-1].end : final[0].start]):
        final.insert(0, marks.pop())
    answers = [mark.answer for mark in final]
    if guess := _SECOND_GUESS.match(text, final[-1].end):  # "\boxed{41}, or maybe 42"
        other = _sentence_at(text, guess.end())
        if _starts_with_value(other) or (in_words and len(other.split()) == 1):
            answers.append(Answer(other, "start"))
    return [inner for answer in answers for inner in (_in_tag(answer, in_words) if priority == _TAGGED else [answer])]


def final_answers(completion: str, *, in_words: bool) -> list[Answer]:
    """What `completion` marks as its answer outside its reasoning, or else the last sentence that may hold one."""
    text = without_reasoning(completion)
    return marked_answers(text, in_words=in_words) or _last_sentence(text, in_words)


def without_reasoning(text: str) -> str:
    """`text` without what stands inside reasoning tags, or after one that is never closed."""
    kept: list[str] = []
    start: int | None = 0  # None inside reasoning
    text = text.rpartition("assistantfinal")[2]  # gpt-oss's last channel, without its special tokens
    for tag in _REASONING.finditer(text):
        if tag[1] or tag[2]:
            kept = kept if start is None else []  # the prompt may have opened the reasoning
            start = tag.end()
        elif start is not None:
            kept.append(text[start : tag.start()])
            start = None
    return "\n".join(kept if start is None else [*kept, text[start:]])


def _tags(text: str) -> Iterator[_Mark]:
    for tag in list(_TAG.finditer(text))[-_MAX_MARKS:]:
        if tag[2].strip(" \n."):  # an empty one repeats the instructions
            yield _Mark(Answer(tag[2].strip(), "all"), *tag.span(), _TAGGED)


def _json_fields(text: str) -> Iterator[_Mark]:
    for field in list(_JSON_FIELD.finditer(text))[-_MAX_MARKS:]:
        value = field[1].removeprefix('"').removesuffix('"').replace("\\\\", "\\")
        if value.strip(" .") and not re.fullmatch("<.*>", value):  # a placeholder repeats the instructions
            yield _Mark(Answer(value, "all"), *field.span(), _BOXED)


def _in_tag(answer: Answer, in_words: bool) -> list[Answer]:
    """The answers inside an `<answer>` tag, which holds the answer alone or sentences that lead to it."""
    if marked := marked_answers(answer.text, in_words=in_words):
        return marked
    has_sentences = re.search(r"\b(?:is|are|so|therefore)\b|[^\W\d_]{2}[.!?]\s|[a-z]{3} .{0,80}\n", answer.text)
    return _last_sentence(answer.text, in_words) if has_sentences else [Answer(answer.text.replace("\n", ", "), "all")]


def _boxes(text: str) -> list[_Mark]:
    spans: list[tuple[int, int, int]] = []
    opened: list[re.Match[str]] = []
    for brace in _BRACE.finditer(text):
        if brace[0].endswith("{") and brace[0] != r"\{":
            opened.append(brace)
        elif brace[0] == "}" and opened and (box := opened.pop())[0] != "{":
            while spans and spans[-1][0] > box.start():  # a box inside this one
                spans.pop()
            spans.append((box.start(), box.end(), brace.start()))
    marks = []
    for start, inside, end in spans[-_MAX_MARKS:]:
        if content := text[inside:end].strip():
            percent = r"\%" if re.match(r"\$? ?\\?%", text[end + 1 : end + 5]) else ""
            marks.append(_Mark(Answer(content + percent, "all"), start, end + 1, _BOXED))
    return marks


def _hash_lines(text: str, in_words: bool) -> Iterator[_Mark]:
    """GSM8K's `#### 42`, which must be told from a Markdown heading."""
    for line in list(_HASHES.finditer(text))[-_MAX_MARKS:]:
        content = line[1].strip()[: MAX_LENGTH + 1]
        if re.match(r"[*\s(]*\d+(?:\.\d+)*(?:[.):]| -(?= [A-Z]))[*\s]+[^\W\d_]", content):  # "#### 2. Check"
            continue
        if in_words:
            if content and not _PHRASE.search(content) and (len(content) < 4 or not text[line.end() :].strip()):
                yield _Mark(Answer(content, "start"), *line.span(), _PHRASED if len(content) < 4 else _TITLED)
        elif _starts_with_value(content):
            titled = re.search(r"\d\s+[A-Z][a-z]|\d\s+\w+ \w+ \w", content)  # "#### 2 Ways", "#### 2 ways to check"
            yield _Mark(Answer(content, "start"), *line.span(), _PHRASED if titled else _BOXED)


def _phrases(text: str, in_words: bool) -> Iterator[_Mark]:
    phrases = list(_PHRASE.finditer(text))[-_MAX_MARKS:]
    priority = _PHRASED
    for phrase, following in zip(phrases, [*phrases[1:], None], strict=False):
        start = next(_BEFORE_PHRASE_VALUE.finditer(text, phrase.end())).end()
        sentence = _sentence_at(text, start)[: max(following.start() - start, 0) if following else None]
        stated = _EXPLANATION.split(sentence)[0]
        span = phrase.start(), start + len(sentence)
        if re.search(r"\\(?:boxed|fbox)|####", sentence) or not plain(stated).strip(" ."):
            continue
        if in_words:
            yield _Mark(Answer(stated, "start"), *span, _PHRASED)
        elif _starts_with_value(stated):
            priority = _BOXED if phrase[1] else priority  # whatever corrects a final answer is as final
            yield _Mark(Answer(stated, "start"), *span, priority)
        elif len(quantities(stated, prose=True)) == 1:  # "Answer: she has 42 apples"
            yield _Mark(Answer(stated, "start"), *span, _PHRASED)


def _sentence_at(text: str, start: int) -> str:
    return _SENTENCE_END.split(text[start : start + MAX_LENGTH + 1], maxsplit=1)[0]


def _starts_with_value(text: str) -> bool:
    found = quantities(text[:200], prose=True)
    return bool(found) and set(found[0].before) <= {"about", "approximately", "exactly", "either", "therefore", "rs"}


def _are_offered_together(between: str) -> bool:
    """Whether the text between two marks makes a list of them, and not a correction or a further step."""
    if len(between) > 70:
        return False
    if re.search(_HEDGE, between, re.IGNORECASE) or not re.search(r"(?i)\b(?!the\b)[a-z]{2}", plain(between)):
        return True
    return bool(re.search(r"\band\b|[,;]", between)) and not _CONCLUSION.search(between) and "\n\n" not in between


def _last_sentence(text: str, in_words: bool) -> list[Answer]:
    text = _HEADING.sub("", text)[-10 * MAX_LENGTH :]
    sentences = [sentence for sentence in _SENTENCE_END.split(text) if re.search(r"\w", sentence)]
    if len(sentences) > 1 and all(map(_is_bare, sentences[-2:])):
        return [Answer(each, "end") for each in sentences[-2:]]
    if in_words:
        verdicts = [found[0] for each in sentences if (found := re.match(r"(?i)\W*(?:yes|no)\W*?(?=[,.!]|$)", each))]
        hedged = [each for each in sentences[-1:] if re.search(_HEDGE, each, re.IGNORECASE)]
        chosen = verdicts + hedged if verdicts else sentences[-1:]
        return [Answer(each, "end") for each in chosen]
    with_value = [each for each in sentences if re.search(r"\d|\\[a-z]|[π∞½¼¾$]", each)] or sentences[-1:]
    goes_on = with_value and _SECOND_GUESS.match(with_value[-1])  # "It is 41. Or 42."
    return [Answer(each, "end") for each in with_value[-2 if goes_on else -1 :]]


def _is_bare(sentence: str) -> bool:
    """Whether this is one number or word, as on a line of a list."""
    return bool(re.fullmatch(r"[-\d\s.,/$]+|\(?[^\W\d_]+\)?", sentence))
