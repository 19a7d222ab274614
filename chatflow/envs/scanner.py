"""Divides the text of a model's turn into reasoning, tool calls and words, in one pass from left to right."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from chatflow.envs.arguments import read_json
from chatflow.envs.call_formats import CallFormat, Cursor, Parameters, ToolCall, json_call
from chatflow.envs.content import valid_text
from chatflow.tokenization.tokenizer import Tokenizer

_MAX_BROKEN = 16  # after so many broken calls the rest of a turn is words, since each may cost a search to its end
_OBJECT = r"""\{\s*["']"""
_LIST_START, _LIST_GOES_ON = re.compile(r"\[\s*\Z"), re.compile(r"\s*(?:[,;](?=\s*\{)|\])")
# Reasoning in tags that a prompt asks for. No template knows them, so it stays among the words, and has no calls.
_PROMPTED_REASONING = r"(?s:<thinking>.*?(?:</thinking>|\Z)|<reasoning>.*?(?:</reasoning>|\Z))"
_CALL_HEAD = re.compile(r"""\{\s*["']name["']\s*:\s*["']([^"'\n]{1,200})["']\s*,?\s*["'](?:arguments|parameters)\b""")


class ReasoningTags(NamedTuple):
    """The pair of tags between which a model writes its reasoning."""

    opener: str
    """A regular expression."""
    closer: str
    """Plain text."""
    closes_only_reasoning: bool = True
    """If so, a closer without an opener shows that all before it was reasoning."""


def literal_tags(opener: str, closer: str) -> ReasoningTags:
    return ReasoningTags(re.escape(opener), closer)


REASONING = (
    literal_tags("<think>", "</think>"),
    literal_tags("[THINK]", "[/THINK]"),  # Mistral
    ReasoningTags(r"<\|channel>(?:thought\b)?", "<channel|>"),  # Gemma 4
    # In gpt-oss, a message of the analysis channel is reasoning even if it is addressed to a tool.
    ReasoningTags(r"(?: ?to=[^\s<]{1,200} ?)?<\|channel\|>analysis(?:<\|message\|>)?", "<|end|>", False),
    ReasoningTags(r" ?to=self<\|message\|>", "<|eom|>", False),  # Muse
    ReasoningTags(r"<\|content_thinking\|>", "<|end_message|>", False),  # Inkling
)


class Span(NamedTuple):
    """A stretch of a turn's text. One of reasoning includes its tags, and `inner` is the text between them."""

    kind: Literal["words", "reasoning", "calls", "broken", "framing"]
    start: int
    end: int
    calls: Sequence[ToolCall] = ()
    inner: str = ""


@dataclass
class Scan:
    """A turn's text, divided into spans."""

    text: str
    spans: list[Span] = field(default_factory=list)
    unclosed: ReasoningTags | None = None
    """The tags of the reasoning inside which the text ends."""

    @property
    def calls(self) -> list[ToolCall]:
        return [call for span in self.spans for call in span.calls]

    def has(self, *kinds: str) -> bool:
        return any(span.kind in kinds for span in self.spans)

    def after_reasoning(self, without_special: Callable[[int, int], str]) -> str | None:
        """The text after the last reasoning, or None if the turn ends inside reasoning.

        `without_special(start, end)` is that slice of the text without special tokens. Framing that has one, such as
        gpt-oss's channel header, is left out whole. An unclosed opener counts as text if it follows words and is no
        special token, as in `print("<think>")`.
        """

        def has_special(start: int, end: int) -> bool:
            return without_special(start, end) != self.text[start:end]

        pieces: list[str] = []
        for span in self.spans:
            is_open = self.unclosed and span is self.spans[-1]
            if is_open and (not "".join(pieces).strip() or has_special(span.start, span.end - len(span.inner))):
                return None
            if span.kind == "reasoning" and not is_open:
                pieces.clear()
            elif span.kind != "framing" or not has_special(span.start, span.end):
                pieces.append(without_special(span.start, span.end))
        return "".join(pieces).strip()


class Scanner:
    """A parser for some call formats and reasoning tags. A JSON object with a name and arguments is always a call."""

    def __init__(
        self, formats: Sequence[CallFormat], reasoning: Sequence[ReasoningTags] = REASONING, wrapper: Sequence[str] = ()
    ) -> None:
        """`wrapper` has the tags that a template puts around its calls, if they are not those of its format."""
        self.formats, self._reasoning = formats, reasoning
        thoughts = [(f"open{at}", each.opener) for at, each in enumerate(reasoning)]
        thoughts += [
            (f"close{at}", re.escape(each.closer)) for at, each in enumerate(reasoning) if each.closes_only_reasoning
        ]
        calls = [(f"call{at}", each.opener) for at, each in enumerate(formats)]
        framing = ("framing", "|".join([*(each.framing for each in formats), *map(re.escape, wrapper)]))
        self._tags = {f"{kind}{at}": each for at, each in enumerate(reasoning) for kind in ("open", "close")}
        self._openers = {f"open{at}" for at in range(len(reasoning))}
        self._formats = {f"call{at}": each for at, each in enumerate(formats)}
        self._any = _any_of([*thoughts, *calls, framing, ("prompted", _PROMPTED_REASONING), ("object", _OBJECT)])
        self._no_calls = _any_of([*thoughts, framing])
        self._beginnings = _any_of([*thoughts, *calls])

    def opened_by(self, tokenizer: Tokenizer, before: Sequence[int]) -> ReasoningTags | None:
        """The reasoning that the last tag of the tokens `before` opens, if nothing but space follows that tag."""
        tail = tokenizer.decode(before[-64:], special=True).rstrip()[-100:]
        return next((each for each in self._reasoning if re.search(f"(?:{each.opener})$", tail)), None)

    def scan(
        self,
        text: str,
        parameters: Parameters | None,
        opened: ReasoningTags | None = None,
        is_token: Callable[[int, int], bool] = lambda start, end: False,
    ) -> Scan:
        """Scans a turn that begins inside the reasoning `opened`, if any. Without `parameters`, it has no calls.

        `is_token` tells whether a span holds a real added token, and not just the characters that spell one.
        """
        scan, broken = Scan(text), 0
        last_name = text.rfind("name")  # no JSON object after this can be a call
        # The search goes on from `at`, and the words that are not yet in a span begin at `words`.
        at = words = self._read_reasoning(scan, opened, 0, 0, is_token) if opened else 0
        while found := (self._no_calls if parameters is None or broken >= _MAX_BROKEN else self._any).search(text, at):
            group, (start, at), span = found.lastgroup or "", found.span(), None
            if group in self._formats:
                span = self._read_calls(text, found, self._formats[group], parameters or {})
            elif group == "object":
                span = self._read_object(text, start, parameters or {}) if start < last_name else None
                if span is None:
                    at = start + 1
                    continue
                span = _with_list_marks(text, span, words)
                start = span.start
            elif group == "prompted":
                continue
            elif group == "framing":
                span = Span("framing", start, at)
            if words < start:
                scan.spans.append(Span("words", words, start))
            if span:
                scan.spans.append(span)
                at, broken = span.end, broken + (span.kind == "broken")
            elif group in self._openers:
                at = self._read_reasoning(scan, self._tags[group], start, at, is_token)
            else:  # a closer without an opener, so all since the last reasoning was reasoning too
                while scan.spans and scan.spans[-1].kind != "reasoning":
                    scan.spans.pop()
                since = scan.spans[-1].end if scan.spans else 0
                scan.spans.append(Span("reasoning", since, at, inner=text[since:start]))
                broken = 0 if since == 0 else broken
            words = at
        if words < len(text):
            scan.spans.append(Span("words", words, len(text)))
        return scan

    def _read_reasoning(
        self, scan: Scan, pair: ReasoningTags, start: int, at: int, is_token: Callable[[int, int], bool]
    ) -> int:
        """Adds the reasoning whose opener is `text[start:at]` to `scan`, and returns where it ends.

        Reasoning that a real token opened is closed only by a real token, since it may quote the closer as text.
        """
        text, needs_token = scan.text, is_token(start, at)
        stop = text.find(pair.closer, at)
        while stop >= 0 and needs_token and not is_token(stop, stop + len(pair.closer)):
            stop = text.find(pair.closer, stop + 1)
        if stop < 0:
            scan.unclosed, stop = pair, len(text)
        end = min(stop + len(pair.closer), len(text))
        scan.spans.append(Span("reasoning", start, end, inner=text[at:stop]))
        return end

    def _read_calls(self, text: str, opener: re.Match[str], form: CallFormat, parameters: Parameters) -> Span:
        cursor = Cursor(text, opener.end(), parameters)
        try:
            calls = form.read(cursor)
            return Span("calls", opener.start(), cursor.at, calls)
        except ValueError as error:
            problem = str(error)
        end = self._end_of_broken(text, opener.end(), form.closer)
        inside, name = text[opener.end() : end], cursor.name
        if not name and (head := _CALL_HEAD.search(inside)):
            name = head[1]
        if not cursor.name:  # a call in JSON may stand among other things, such as a code fence
            for found in re.finditer(_OBJECT, inside[: inside.rfind("name") + 1]):
                span = self._read_object(inside, found.start(), parameters)
                if span and span.kind == "calls":
                    return Span("calls", opener.start(), opener.end() + span.end, span.calls)
                if span:
                    break
        return Span("broken", opener.start(), end, [ToolCall(valid_text(name), {}, problem)])

    def _read_object(self, text: str, start: int, parameters: Parameters) -> Span | None:
        """Reads a JSON object that stands outside any call's tags. Returns None if it is no call, such as an answer.

        Invalid JSON counts as a broken call only if it begins as a call does.
        """
        cursor, head = Cursor(text, start, parameters), _CALL_HEAD.match(text, start)
        try:
            value = cursor.read(read_json)
        except ValueError as error:
            if not head:
                return None
            end = self._end_of_broken(text, head.end(), f"(?={_CALL_HEAD.pattern})")
            return Span("broken", start, end, [ToolCall(head[1], {}, str(error))])
        name, arguments = value.get("name"), value.get("arguments", value.get("parameters"))
        known = (
            isinstance(name, str) and name in parameters and not value.keys().isdisjoint(("arguments", "parameters"))
        )
        if not known and not (isinstance(name, str) and isinstance(arguments, dict)):
            return None
        try:
            return Span("calls", start, cursor.at, [json_call(cursor, value)])
        except ValueError as error:
            return Span("broken", start, cursor.at, [ToolCall(valid_text(name), {}, str(error))])

    def _end_of_broken(self, text: str, at: int, closer: str) -> int:
        """Where a broken call ends: after its closer, or where reasoning or another call begins."""
        following = self._beginnings.search(text, at)
        limit = following.start() if following else len(text)
        closed = re.compile(closer).search(text, at, limit)
        return closed.end() if closed else limit


def _with_list_marks(text: str, span: Span, earliest: int) -> Span:
    """Widens a call by the brackets and commas of the list that it stands in."""
    before = _LIST_START.search(text, max(earliest, span.start - 20), span.start)
    after = _LIST_GOES_ON.match(text, span.end)
    return span._replace(start=before.start() if before else span.start, end=after.end() if after else span.end)


def _any_of(patterns: Sequence[tuple[str, str]]) -> re.Pattern[str]:
    """A pattern that matches any of `patterns`, and whose `lastgroup` is the name of the one that matched."""
    return re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in patterns))
