"""Encodes a prompt together with its completion: as an example to learn from, or as a text to score."""

import bisect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from chatflow.data.images import ImageRef, images_in
from chatflow.data.names import is_sequence
from chatflow.data.rows import text_or_messages
from chatflow.data.values import BadRow
from chatflow.records.errors import Refused
from chatflow.tokenization import long_text
from chatflow.tokenization.image_marks import has_marks, marked, without_images
from chatflow.tokenization.plain_text import ESCAPE
from chatflow.tokenization.released import released_example
from chatflow.tokenization.repairs import END_THINK, HIDDEN_END_THINK, drops_calls, with_reasoning_kept
from chatflow.tokenization.spelled_tools import spelled_out, with_calls_as_text
from chatflow.tokenization.template import CALLING, QUESTION, RESULT, ChatTemplate, Message
from chatflow.tokenization.tokenizer import Messages, Prompt, Tokenizer
from chatflow.tokenization.truncation import keep_end
from chatflow.tokenization.turns import Turn, find_turns

Example = tuple[list[int], list[bool]]
"""Tokens, and a mask of those that the model is to write. The mask covers each end token, and never position 0."""


@dataclass(frozen=True)
class Chat:
    """An example's messages as they go to the chat template, which `tokenizer` holds with its tools."""

    tokenizer: Tokenizer
    messages: Messages
    """With each image as its mark."""
    first: int
    """The index of the completion's first message."""
    begun: Messages | None = None
    """The prompt, if the completion goes on with its last message."""
    images: tuple[ImageRef, ...] = ()

    def render(self, **options: bool) -> str:
        """The text, in which the end of reasoning may still be hidden."""
        return self.tokenizer.render_chat(self.messages, None, **options)

    def text(self, **options: bool) -> str:
        return _shown(self.render(**options))

    def trained(self) -> list[int]:
        """The indices of the messages to learn. OpenAI's format leaves one out by a `weight` of 0."""
        rest = enumerate(self.messages[self.first :], self.first)
        return [index for index, message in rest if message["role"] == "assistant" and message.get("weight") != 0]


def encode_row(
    tokenizer: Tokenizer,
    row: Mapping[str, Any],
    columns: Sequence[str],
    max_prompt_tokens: int | None = None,
    context: int | None = None,
) -> list[Example]:
    """The row's prompt with each of its `columns`, under its tools and template variables.

    An example that is far over `context` tokens may lack its middle, and still has that many at either end.
    """
    if tokenizer.as_released:
        return [
            encode_example(tokenizer, row["prompt"], row[name], max_prompt_tokens, False, context) for name in columns
        ]
    tokenizer, completions = tokenizer.for_row(row), completions_of(row, columns)
    if is_sequence(row):  # these are a model's words, and not the user's data
        completions = tokenizer.plain(completions)
    spell = must_spell_tools(tokenizer, completions)
    return [encode_example(tokenizer, row["prompt"], each, max_prompt_tokens, spell, context) for each in completions]


def row_prompt_ids(tokenizer: Tokenizer, row: Mapping[str, Any], max_tokens: int | None) -> list[int]:
    """The tokens of a checked row's prompt, to show or to count. An example's prompt may have none."""
    tokenizer = tokenizer.for_row(row)
    return tokenizer.encode_prompt(measurable(tokenizer, row["prompt"]), max_tokens) if row["prompt"] else []


def completions_of(row: Mapping[str, Any], columns: Sequence[str]) -> list[Prompt]:
    """The row's `columns` as text or messages. Reading the data has left alone those that a flow names itself."""
    try:
        return [row[name] if name == "completion" else text_or_messages(dict(row), name) for name in columns]
    except BadRow as error:
        raise Refused(str(error)) from None


def must_spell_tools(tokenizer: Tokenizer, completions: Sequence[Prompt]) -> bool:
    """Whether the template would drop a call. It is decided for a whole row, so that a pair keeps one prompt."""
    messages = (message for each in completions if not isinstance(each, str) for message in each)
    return any(tokenizer.template.learn(drops_calls, bool(m["content"])) for m in messages if m.get("tool_calls"))


def encode_example(
    tokenizer: Tokenizer,
    prompt: Prompt,
    completion: Prompt,
    max_prompt_tokens: int | None = None,
    spell: bool = False,
    context: int | None = None,
) -> Example:
    """Encodes prompt and completion as one text. With `spell`, tools and their calls are written as text."""
    if isinstance(prompt, str) and isinstance(completion, str):
        tokens, mask = _text_example(
            tokenizer, prompt, tokenizer.abridged(completion, context), max_prompt_tokens, context
        )
    else:
        if max_prompt_tokens is not None and measurable(tokenizer, prompt) is prompt:
            prompt = tokenizer.shorten_chat(as_chat(prompt), max_prompt_tokens, None)
        if tokenizer.as_released:
            tokens, mask = released_example(tokenizer, as_chat(prompt), _joined(as_chat(prompt), completion))
        else:
            tokens, mask = _chat_example(build_chat(tokenizer, prompt, completion, spell), context)
    mask[0] = False
    if not any(mask):
        raise Refused("the example has no token to learn; give it a completion by the assistant")
    return tokens, mask


def measurable(tokenizer: Tokenizer, prompt: Prompt) -> Prompt:
    """An example's prompt in a form that the template renders without the completion.

    Before the assistant's greeting, the prompt is a system message alone. Some templates demand a user's message too.
    """
    if isinstance(prompt, str) or any(message["role"] == "user" for message in prompt):
        return prompt
    return prompt if tokenizer.template.probe(prompt, tokenizer.tools) else [*prompt, *as_chat("")]


def build_chat(tokenizer: Tokenizer, prompt: Prompt, completion: Prompt, spell: bool = False) -> Chat:
    """Joins a prompt and its completion, so that the template keeps the completion's calls and reasoning."""
    prompt = as_chat(prompt)
    if images := (*images_in(prompt), *images_in(completion)) if tokenizer.image_layout else ():
        prompt, completion = marked(prompt), completion if isinstance(completion, str) else marked(completion)
    if spell:
        prompt = spelled_out(prompt, tokenizer.tools)
        completion = completion if isinstance(completion, str) else spelled_out(completion, None)
        tokenizer = tokenizer.with_tools(None)
    messages = _joined(prompt, completion)
    first = min(len(prompt), len(messages) - 1)
    begun = prompt if first < len(prompt) else None
    chat = Chat(tokenizer, with_reasoning_kept(tokenizer.template, messages, first), first, begun, images)
    if images and has_marks([messages[index] for index in chat.trained()]):
        raise Refused("a message of the assistant has an image, and a model learns to write only text; remove it")
    return chat


def encode_text(tokenizer: Tokenizer, prompt: Prompt, completion_text: str, max_tokens: int | None = None) -> list[int]:
    """Encodes the text that a classifier scores. Over `max_tokens`, it keeps the start token and the text's end."""
    completion = completion_text if tokenizer.as_released else tokenizer.plain(completion_text)
    text = tokenizer.abridged(render_text(tokenizer, prompt, completion), max_tokens)
    ids = tokenizer.started(tokenizer.encode_bare(text))
    if isinstance(prompt, str) or not tokenizer.hf.chat_template or not tokenizer.is_closed(ids):
        ids += tokenizer.end
    if max_tokens is not None and len(ids) > max_tokens:
        ids = keep_end(ids, max_tokens, tokenizer.start)
    return ids or tokenizer.example_end()  # a model cannot score no tokens at all


def render_text(tokenizer: Tokenizer, prompt: Prompt, completion_text: str) -> str:
    """The text that a classifier scores. It reads no images."""
    if isinstance(prompt, str):
        return prompt + completion_text
    prompt = without_images(prompt)
    if not tokenizer.hf.chat_template:
        messages = _answered(prompt, completion_text)
        shown = messages if tokenizer.as_released else with_calls_as_text(messages)
        return "\n".join(message["content"] for message in shown)
    if tokenizer.as_released:
        with suppress(Refused):  # an episode's transcript is in today's form
            return tokenizer.render_chat(_answered(prompt, completion_text), None)
    if any(message["role"] == "tool" or message.get("tool_calls") for message in prompt):
        # An episode may hold what this template does not take, such as two calls in a turn, or a broken one's result.
        parallel = any(len(message.get("tool_calls") or ()) > 1 for message in prompt)
        if not tokenizer.template.learn(drops_calls, True, 2 if parallel else 1):
            with suppress(Refused):
                return build_chat(tokenizer, prompt, completion_text).text()
        return build_chat(tokenizer, prompt, completion_text, spell=True).text()
    return build_chat(tokenizer, prompt, completion_text).text()


def _text_example(
    tokenizer: Tokenizer, prompt: str, completion: str, limit: int | None, context: int | None
) -> Example:
    whole, prompt = prompt, tokenizer.abridged(prompt, limit or context)
    opening = tokenizer.prompt_ids(prompt, None)
    tokens = tokenizer.started(tokenizer.encode_bare(prompt + completion))
    # A token that spans the boundary counts as the completion's.
    shared = common_length(opening, tokens)
    head, rest = tokens[:shared], tokens[shared:]
    if limit is not None and len(opening) > limit:
        # Cut by the prompt's own length, so that both rows of a pair keep the same prompt.
        head = tokenizer.shorten_text(whole, limit)[: (shared - len(opening)) or None]
    if not rest or rest[-1] not in (*tokenizer.stop_ids, *tokenizer.end):
        rest += tokenizer.example_end()
    return head + rest, [False] * len(head) + [True] * len(rest)


def _chat_example(chat: Chat, context: int | None) -> Example:
    tokenizer, text, trained = chat.tokenizer, chat.render(), set(chat.trained())
    turns = [turn for turn in find_turns(tokenizer, chat.messages, text, chat.first) if turn.index in trained]
    spans = [(turn.start, turn.end) for turn in turns]
    if chat.begun and turns:
        spans[0] = (max(turns[0].start, common_length(tokenizer.render(chat.begun), _shown(text))), turns[0].end)
    tokens, mask = _encode_spans(tokenizer, text, spans, context, chat.images)
    if turns and _is_left_open(chat, turns[-1], tokens):
        # Without an end token, the model would not learn to stop.
        calls = bool(chat.messages[-1].get("tool_calls"))
        closer = calls and tokenizer.template.learn(_stop_after_calls, tokenizer.stop_ids)
        tokens += closer or tokenizer.example_end()
        learned = len(mask) - mask[::-1].index(True) if any(mask) and not turns[-1].stops else len(mask)
        mask[learned:] = [True] * (len(tokens) - learned)
    return tokens, mask


def _is_left_open(chat: Chat, turn: Turn, tokens: list[int]) -> bool:
    last = turn.index == len(chat.messages) - 1
    # A tokenizer with end tokens of its own, as a reward model's has, closes every text that it scores.
    return last and (not turn.stops or bool(chat.tokenizer.end)) and not chat.tokenizer.is_closed(tokens)


def _stop_after_calls(template: ChatTemplate, stop_ids: Sequence[int]) -> list[int]:
    """The end token of a calling turn, in templates such as GLM's, which write it only before the result."""
    between = template.probe([QUESTION, CALLING, RESULT]).partition("CALLED")[2].rpartition(RESULT["content"])[0]
    return [token for token in template.hf(between, add_special_tokens=False)["input_ids"] if token in stop_ids][:1]


def _encode_spans(
    tokenizer: Tokenizer, text: str, spans: Sequence[tuple[int, int]], context: int | None, images: Sequence[ImageRef]
) -> Example:
    """Encodes `text`, with a mask of the tokens that overlap one of the ranges of characters."""
    if HIDDEN_END_THINK in text:
        spans = [(len(_shown(text[:start])), len(_shown(text[:end]))) for start, end in spans]
        text = _shown(text)
    if context and (gaps := tokenizer.gaps(text, context)):
        text = long_text.without(text, gaps)
        moved = [[long_text.position_without(edge, gaps) for edge in span] for span in spans]
        # A turn inside a gap keeps one character, so that the example still has something to learn.
        spans = list(dict.fromkeys((start, max(end, start + 1)) for start, end in moved))
    if not (layout := tokenizer.image_layout):
        return _encode_written_spans(tokenizer, text, spans)
    if (written := layout.written(text)) != text:
        spans = [(len(layout.written(text[:start])), len(layout.written(text[:end]))) for start, end in spans]
    ids, mask = _encode_written_spans(tokenizer, written, spans)
    tokens, placeholder = layout.expanded(ids, text, images), layout.placeholder_id
    of_text = (trained for token, trained in zip(ids, mask, strict=True) if token != placeholder)
    return tokens, [token != placeholder and next(of_text) for token in tokens]


def _encode_written_spans(tokenizer: Tokenizer, text: str, spans: Sequence[tuple[int, int]]) -> Example:
    if ESCAPE in text or not tokenizer.hf.is_fast:  # neither has the tokens' offsets
        ids = tokenizer.encode_written(text)
        edges = [[common_length(tokenizer.encode_written(text[:at]), ids) for at in span] for span in spans]
    else:
        encoded = tokenizer.hf(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, (starts, ends) = list(encoded["input_ids"]), zip((0, 0), *encoded["offset_mapping"], strict=True)
        edges = [
            [bisect.bisect_right(ends, start, 1) - 1, bisect.bisect_left(starts, end, 1) - 1] for start, end in spans
        ]
        for edge, (start, _) in zip(edges, spans, strict=True):
            # A header's token may have swallowed the white space with which the turn begins.
            if edge[0] < len(ids) and starts[edge[0] + 1] < start and not text[start : ends[edge[0] + 1]].strip():
                edge[0] += text[starts[edge[0] + 1] : start].strip() in tokenizer.controls.ids
    mask = [False] * len(ids)
    for first, last in edges:
        mask[first:last] = [True] * (last - first)
    tokens = tokenizer.started(ids)
    return tokens, ([False] * len(tokens) + mask)[-len(tokens) :]


def _shown(text: str) -> str:
    return text.replace(HIDDEN_END_THINK, END_THINK)


def as_chat(prompt: Prompt) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _joined(prompt: Messages, completion: Prompt) -> Messages:
    return _answered(prompt, completion) if isinstance(completion, str) else [*prompt, *completion]


def _answered(prompt: Messages, text: str) -> list[Message]:
    if prompt and prompt[-1]["role"] == "assistant":
        return [*prompt[:-1], {**prompt[-1], "content": prompt[-1]["content"] + text}]
    return [*prompt, {"role": "assistant", "content": text}]


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
