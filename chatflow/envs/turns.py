"""Reads a model's sampled turn as a chat message, in the format that its chat template writes."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from chatflow.data.messages import REASONING_FIELDS
from chatflow.envs.added_tokens import TAG, AddedTokens
from chatflow.envs.call_formats import FORMATS, HERMES, LFM, LFM_UNESCAPED, Cursor, Parameters, ToolCall, json_call
from chatflow.envs.scanner import REASONING, ReasoningTags, Scan, Scanner, literal_tags
from chatflow.tokenization.examples import common_length
from chatflow.tokenization.template import ANSWER, CALLING, QUESTION, RESULT, TOOL, ChatTemplate, Message, function_of
from chatflow.tokenization.tokenizer import Tokenizer

_MAX_CALLS = 128  # of one turn: some templates take time that grows with the square of their number
# Texts and arguments that a template is given, to find out where and how it writes them.
_THOUGHT = "PONDERED"
_SIMPLE_ARGUMENTS: dict[str, Any] = {"x": 17}
_TRICKY_ARGUMENTS: dict[str, Any] = {
    "x": 17,
    "code": " if a:\n\tb('\\n', \"c\")\n",
    "digits": "007",
    "more": [True, {"k": None}],
}
_ARGUMENT_TYPES = {"x": "integer", "code": "string", "digits": "string", "more": "array"}
_PROBED_TOOL: Message = {
    "type": "function",
    "function": {
        "name": "CALLED",
        "parameters": {"properties": {key: {"type": _ARGUMENT_TYPES[key]} for key in _ARGUMENT_TYPES}},
    },
}


class Turn(NamedTuple):
    """A turn of the model, as it was read."""

    text: str
    """The turn without special tokens, as `Env.step` gets it."""
    message: dict[str, Any]
    """The turn as a message of the transcript. Its `tool_calls` are the calls that could be read."""
    calls: list[ToolCall]
    """All its calls in order, including broken ones."""
    words: str
    """What it says outside its reasoning and its readable calls."""
    after_reasoning: str | None
    """What follows its last reasoning, or None if it ends inside reasoning. See `Scan.after_reasoning`."""
    reasoning: str = ""


class TurnReader:
    """A parser of the turns of one chat template's model. `TurnReader.of` makes one for each template.

    It learns the model's formats by rendering small chats, and by reading back what the template wrote.
    """

    def __init__(self, template: ChatTemplate, stop_ids: tuple[int, ...]) -> None:
        self._template, self._stop_ids, hf = template, stop_ids, template.hf
        self._added = template.learn(AddedTokens, stop_ids)
        self.reasoning_key, reasoning = self._probe_reasoning()
        evidence = "\n".join([template.source, self._render_call(_SIMPLE_ARGUMENTS), *self._added.texts.values()])
        formats = [form for form in FORMATS if re.search(form.evidence, evidence)]
        unescaped = [LFM_UNESCAPED if form is LFM else form for form in formats]
        wrapper = self._probe_wrapper(Scanner(formats, reasoning))
        readers = [(Scanner(each, reasoning, wrapper), False) for each in (formats, unescaped)]
        if getattr(hf, "response_template", None):
            readers.append((readers[0][0], True))
        # Each reader is a scanner, and whether transformers parses too. The first that reads back most is used.
        scores = [
            [self._reads_back(each, *reader) for each in (_SIMPLE_ARGUMENTS, _TRICKY_ARGUMENTS)] for reader in readers
        ]
        self.scanner, self._ask_tokenizer = readers[scores.index(max(scores))]

        self.writes_calls: bool = max(scores)[0]
        """Whether the template writes calls, in a format that is read here."""
        # LFM2's first template leaves calls to the text of a message, but its tokens tell their format.
        known = self.writes_calls or ("CALLED" not in self._render_call(_SIMPLE_ARGUMENTS) and formats != [HERMES])
        answered = template.probe([QUESTION, CALLING, RESULT], [TOOL], add_generation_prompt=True)
        describes_tools = known and "DESCRIBED" in answered
        self.shows_results: bool = "RETURNED" in answered and (self.writes_calls or describes_tools)
        """Whether messages of the role `tool` can be left to the template."""
        self.shows_tools: bool = describes_tools and self.shows_results
        """Whether the tools' descriptions can be left to it too."""
        self.needs_ids = self.writes_calls and any(
            template.probe(_calls_and_results(count, ids=True)) != template.probe(_calls_and_results(count, ids=False))
            for count in (1, 2)
        )
        """Whether the template's text depends on the ids of calls."""
        both = {**CALLING, "content": "ANSWERED", self.reasoning_key or "": _THOUGHT}
        self._takes_words_and_reasoning = not self.writes_calls or bool(template.probe([QUESTION, both]))

    @staticmethod
    def of(tokenizer: Tokenizer) -> "TurnReader":
        return tokenizer.template.learn(TurnReader, tokenizer.stop_ids)

    def read(
        self,
        tokenizer: Tokenizer,
        tokens: Sequence[int],
        before: Sequence[int],
        tools: Sequence[Message],
        opened: ReasoningTags | None,
    ) -> Turn:
        """Reads the turn `tokens`, which follows the tokens `before`, inside the reasoning `opened` if any."""
        text, decoded = tokenizer.decode(tokens, after=before), self._added.decode(tokenizer, tokens, before)
        scan = self.scanner.scan(decoded.text, _parameters(tools) if tools else None, opened, decoded.is_token)
        if self._ask_tokenizer and tools and not scan.unclosed:
            lead = tokenizer.decode(before[-64:], special=True)
            if turn := self._read_by_tokenizer(text, scan, lead, tools, tokens[-1] in tokenizer.stop_ids):
                return turn
        message, (words, reasoning) = self._message(text, scan), self._words_and_reasoning(text, scan)
        after_reasoning = scan.after_reasoning(decoded.without_special)
        return Turn(text, message, _within_call_limit(scan.calls), words, after_reasoning, reasoning)

    def closing_length(self, value: str) -> int | None:
        """How many characters the template writes after a call's last argument, the string `value`, to close it.

        Returns None if that cannot be told.
        """
        written = self._render_call({"x": value})
        spans = self.scanner.scan(written, {}).spans
        last = max((at for at, span in enumerate(spans) if span.kind == "calls"), default=None)
        if last is None or value not in written:
            return None
        end = spans[last].end
        for span in spans[last + 1 :]:
            if span.kind == "framing":
                end = span.end
            elif written[span.start : span.end].strip():
                break
        return end - written.rindex(value) - len(value)

    def _message(self, text: str, scan: Scan) -> dict[str, Any]:
        """The turn as a message. One without calls keeps `text` whole, if the template renders that the same."""
        plain = {"role": "assistant", "content": text}
        if not scan.has("reasoning", "calls", "broken", "framing"):
            return plain
        key = self.reasoning_key
        content, reasoning = self._words_and_reasoning(text, scan, apart=key is not None)
        message = self._build_message(content, reasoning, scan.calls)
        if scan.calls or text not in (scan.text, self._without_stop_token(scan.text)):
            return message
        same = self._template.probe([QUESTION, plain]) == self._template.probe([QUESTION, message])
        return plain if same or scan.unclosed or not key else message

    def _words_and_reasoning(self, text: str, scan: Scan, apart: bool = True) -> tuple[str, str]:
        """The turn's words and its reasoning. Broken calls count as words, and so does reasoning unless `apart`."""
        if not scan.has("reasoning", "calls", "broken", "framing"):
            return text, ""
        pieces = []
        for span in scan.spans:
            piece = scan.text[span.start : span.end]
            if span.kind == "words":
                pieces.append(self._added.hidden.sub("", piece))
            elif span.kind == "broken" or (span.kind == "reasoning" and not apart):
                pieces.append(self._without_stop_token(piece) if span is scan.spans[-1] else piece)
        thoughts = (self._added.hidden.sub("", span.inner).strip() for span in scan.spans)
        return "".join(pieces).strip(), "\n".join(filter(None, thoughts)) if apart else ""

    def _without_stop_token(self, text: str) -> str:
        stops = (self._added.texts.get(index, "") for index in self._stop_ids)
        return next((text.removesuffix(stop) for stop in stops if stop and text.endswith(stop)), text)

    def _build_message(self, content: str, reasoning: str, calls: Sequence[ToolCall]) -> dict[str, Any]:
        readable = [call for call in _within_call_limit(calls) if call.error is None]
        if readable and content and reasoning and not self._takes_words_and_reasoning:
            content, reasoning = "", f"{reasoning}\n{content}"
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if reasoning:
            message[self.reasoning_key or REASONING_FIELDS[0]] = reasoning
        if readable:
            message["tool_calls"] = [call_entry(call.name, call.arguments) for call in readable]
        return message

    def _read_by_tokenizer(
        self, text: str, scan: Scan, lead: str, tools: Sequence[Message], finished: bool
    ) -> Turn | None:
        """Reads a turn with transformers, by the tokenizer's own `response_template`. None leaves it to `scan`."""
        thought = [span for span in scan.spans if span.kind == "reasoning"]
        rest = scan.text[thought[-1].end :] if thought else scan.text
        try:
            parsed = self._template.hf.parse_response(rest, prefix="" if thought else lead, tools=list(tools))
            calls = [json_call(Cursor("", 0, {}), dict(function_of(call))) for call in parsed.get("tool_calls") or ()]
            if calls and not finished:  # transformers would take the beginning of a call for all of it
                raise ValueError("the turn was cut off")
        except Exception as error:  # a response template's parsers may raise anything
            return Turn(text, {"role": "assistant", "content": text}, [ToolCall("", {}, str(error)[:200])], text, text)
        own = [str(parsed[key]) for key in REASONING_FIELDS if parsed.get(key)]
        if not calls and not own:
            return None
        content = str(parsed.get("content") or "").strip()
        if not calls:  # the words outside its reasoning may still hold a call in JSON
            words = Scanner([HERMES]).scan(content, _parameters(tools))
            calls, content = words.calls, self._message(content, words)["content"]
        reasoning = "\n".join([*(span.inner.strip() for span in thought), *own])
        message = self._build_message(content, reasoning, calls)
        return Turn(text, message, _within_call_limit(calls), content, content, reasoning)

    def _render_call(self, arguments: dict[str, Any]) -> str:
        """What the template writes for a turn with one call."""
        calling = {**CALLING, "tool_calls": [call_entry("CALLED", arguments) | {"id": call_id(0)}]}
        return self._template.probe([QUESTION, calling]).rpartition(QUESTION["content"])[2]

    def _reads_back(self, arguments: dict[str, Any], scanner: Scanner, ask_tokenizer: bool) -> bool:
        """Whether this reader recovers a call with these arguments from what the template writes for it."""
        written = self._render_call(arguments)
        calls = scanner.scan(written, _parameters([_PROBED_TOOL])).calls
        if ask_tokenizer:
            asked = self._template.probe([QUESTION], add_generation_prompt=True).rpartition(QUESTION["content"])[2]
            lead = written[: common_length(asked, written)]
            turn = self._read_by_tokenizer("", scanner.scan(written[len(lead) :], {}), lead, [_PROBED_TOOL], True)
            calls = turn.calls if turn else []
        return calls == [ToolCall("CALLED", arguments)]

    def _probe_wrapper(self, scanner: Scanner) -> tuple[str, ...]:
        """The pair of tags, such as `<minimax:tool_call>`, that the template writes around what `scanner` reads."""
        written = self._render_call(_SIMPLE_ARGUMENTS)
        for span in scanner.scan(written, _parameters([_PROBED_TOOL])).spans:
            if span.kind == "calls":
                opener = re.search(rf"({TAG.pattern})\s*\Z", written[: span.start])
                closer = TAG.match(written[span.end :].lstrip())
                if opener and closer and closer[0].replace("/", "") == opener[1]:
                    return opener[1], closer[0]
        return ()

    def _probe_reasoning(self) -> tuple[str | None, tuple[ReasoningTags, ...]]:
        """The key under which the template takes a message's reasoning, and the tags that mark reasoning."""
        for key, turn in itertools.product(REASONING_FIELDS, (ANSWER, CALLING)):
            written = self._template.probe([QUESTION, {**turn, key: _THOUGHT}]).rpartition(QUESTION["content"])[2]
            if _THOUGHT in written:
                known = any(_THOUGHT in span.inner for span in Scanner([HERMES]).scan(written, None).spans)
                own = re.search(rf"({TAG.pattern})\s*{_THOUGHT}\s*({TAG.pattern})", written)
                return key, (*REASONING, literal_tags(own[1], own[2])) if own and not known else REASONING
        return None, REASONING


def _within_call_limit(calls: Sequence[ToolCall]) -> list[ToolCall]:
    if len(calls) <= _MAX_CALLS:
        return list(calls)
    error = f"a turn may have {_MAX_CALLS} calls, and the {len(calls) - _MAX_CALLS} after them were not run"
    return [*calls[:_MAX_CALLS], ToolCall("", {}, error)]


def call_entry(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """An entry of a message's `tool_calls`, as transformers and TRL have it."""
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def call_id(number: int) -> str:
    return f"call{number:05d}"  # Mistral's templates want nine letters or digits


def _calls_and_results(count: int, ids: bool) -> list[Message]:
    names = [f"CALLED{at}" for at in range(count)]
    calls = [
        call_entry(name, _SIMPLE_ARGUMENTS) | ({"id": call_id(at)} if ids else {}) for at, name in enumerate(names)
    ]
    results = [
        {"role": "tool", "name": name, "content": "RETURNED"} | ({"tool_call_id": call_id(at)} if ids else {})
        for at, name in enumerate(names)
    ]
    return [QUESTION, {**CALLING, "tool_calls": calls}, *results]


def _parameters(tools: Sequence[Message]) -> Parameters:
    functions = map(function_of, tools)
    return {function["name"]: function.get("parameters", {}).get("properties", {}) for function in functions}
