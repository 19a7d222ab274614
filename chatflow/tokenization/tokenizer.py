"""Turns prompts and observations into token ids, with each special token where it belongs."""

import copy
import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from chatflow.config.schema import DataConfig, ReleasedDataConfig
from chatflow.data.images import ImageRef, images_in
from chatflow.data.names import is_sequence
from chatflow.records.errors import Refused
from chatflow.storage.processor_files import processor_template
from chatflow.tokenization import long_text, truncation
from chatflow.tokenization.image_layouts import ImageLayout
from chatflow.tokenization.image_marks import mark_of, outside_marks
from chatflow.tokenization.loading import load_hf_tokenizer, load_image_layout
from chatflow.tokenization.plain_text import ESCAPE, ControlTokens
from chatflow.tokenization.template import QUESTION, VISION_FAMILY_NAMES, ChatTemplate
from chatflow.tokenization.template import Messages as Messages
from chatflow.tokenization.template import Tools as Tools

Prompt = str | Messages
_CALL_CHARACTERS = 1 << 18  # of a rendered chat, in one call of the tokenizer


class FarTooLong(Refused):
    """A prompt is so much longer than the model's context that it was not tokenised."""


class Tokenizer:
    """A wrapper around a transformers tokenizer, `hf`. Input that cannot be encoded raises `Refused`."""

    def __init__(
        self,
        hf: Any,
        model_stop_ids: Sequence[int] = (),
        data: DataConfig | None = None,
        image_layout: ImageLayout | None = None,
    ) -> None:
        """`data` has the run's settings for the chat template. Without an `image_layout`, images are refused."""
        self.hf, self.image_layout = hf, image_layout
        without_vision = f"{hf.name_or_path} does not run with vision, as a {VISION_FAMILY_NAMES} can"
        self.why_no_images = None if image_layout else without_vision
        """Why it refuses images, or None if it takes them. The reason can follow "because"."""
        variables, date = (data.chat_template_kwargs, data.template_date) if data else (None, None)
        self.template = ChatTemplate(hf, variables, date, image_layout.template_token if image_layout else None)
        self._reserved_ids = tuple(image_layout.reserved) if image_layout else ()
        self.tools: Tools = None
        """The tools that a chat offers, unless a call names others. See `for_row`."""
        self.as_released = isinstance(data, ReleasedDataConfig)
        """Whether rows are encoded as the first release did it: with nothing but their messages, as they are."""
        self._run_template = self.template
        own = [] if hf.eos_token_id is None else [hf.eos_token_id]
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys([*own, *model_stop_ids]))
        # What the tokenizer puts around a text, such as [CLS] and [SEP]. Its attributes do not say.
        bare, whole = self.encode_bare("a"), list(hf("a")["input_ids"])
        at = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
        self.start: list[int] = whole[:at]
        self.end: list[int] = whole[at + len(bare) :]

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], data: DataConfig | None = None, with_vision: bool = False
    ) -> "Tokenizer":
        """With `with_vision`, a vision-language model's tokenizer takes images, and uses its processor's template."""
        path = os.fspath(path)
        hf, stop_ids = load_hf_tokenizer(path)
        layout = load_image_layout(hf, path, data) if with_vision else None
        if layout:
            hf.chat_template = processor_template(path) or hf.chat_template
        return cls(hf, stop_ids, data, layout)

    def image_tokens(self, image: ImageRef) -> int:
        """How many tokens the processor writes for an image."""
        return len(self.encode_bare(mark_of(image)))

    def for_row(self, row: Mapping[str, Any], tools: bool = True) -> "Tokenizer":
        """This tokenizer with a data row's `chat_template_kwargs` and, unless `tools` is false, its `tools`."""
        variables, offered = row.get("chat_template_kwargs"), row.get("tools") if tools else None
        # A `tools` column of another kind, such as a list of names, is for a reward or an environment.
        offered = offered if isinstance(offered, list) and all(isinstance(t, Mapping) for t in offered) else None
        if self.as_released or not (variables or offered):
            return self
        bound = self.with_tools(offered)
        bound.template = self.template.with_variables(variables)
        return bound

    def with_tools(self, tools: Tools) -> "Tokenizer":
        bound = copy.copy(self)
        bound.tools = tools
        return bound

    @property
    def controls(self) -> ControlTokens:
        return self._run_template.learn(ControlTokens, self.stop_ids + self._reserved_ids)

    def plain(self, value: Any) -> Any:
        """Text, or messages, in which a spelled control token will be encoded as the characters that spell it.

        The result holds invisible escapes, and is only for this tokenizer's methods to encode.
        """
        if isinstance(value, str):
            return self.controls.escape(value)
        if isinstance(value, Mapping):
            return {self.plain(key): self.plain(each) for key, each in value.items()}
        return [self.plain(each) for each in value] if isinstance(value, list | tuple) else value

    def plain_prompt(self, prompt: Prompt, row: Mapping[str, Any]) -> Prompt:
        """A prompt that a flow or an environment built from `row`, as plain text wherever it may quote a model.

        Control tokens stay in what it takes over from the row's own prompt, and in the markup of a rendered chat.
        """
        if self.as_released:
            return prompt
        own, quoted = row.get("prompt"), row.get("text") if is_sequence(row) else None
        if not isinstance(prompt, str):
            given = own if isinstance(own, list) else []
            return [message if message in given else self.plain(message) for message in prompt]
        if self._is_rendered(prompt):
            # A completion that is nothing but a control token cannot be told from the markup.
            whole = quoted and not self.controls.pattern.fullmatch(quoted)
            return prompt.replace(str(quoted), self.plain(quoted)) if whole else prompt
        before, found, after = prompt.partition(own) if own and isinstance(own, str) else (prompt, "", "")
        return str(self.plain(before) + found + self.plain(after))

    def _is_rendered(self, text: str) -> bool:
        """Whether text begins with a control token, or as the template begins a chat."""
        opening = self.template.learn(_chat_opening)
        return bool(self.controls.pattern.match(text.lstrip()) or (opening and text.startswith(opening)))

    @cached_property
    def vocabulary_digest(self) -> str:
        """A hash of the vocabulary, which is equal for two tokenizers if every id means the same token."""
        return hashlib.sha256(json.dumps(sorted(self.hf.get_vocab().items())).encode()).hexdigest()[:16]

    def save(self, folder: str | os.PathLike[str], append_end: bool = False) -> None:
        """Saves the tokenizer. With `append_end`, the saved one adds a training example's end token to every text.

        A reward model that was trained on examples needs that, to see texts as it did in training.
        """
        hf = self.hf
        if append_end and not self.end:
            from tokenizers import processors

            hf = copy.deepcopy(hf)
            ids = [*self.start, *self.example_end()]
            names = hf.convert_ids_to_tokens(ids)
            hf.backend_tokenizer.post_processor = processors.TemplateProcessing(
                single=[*names[:-1], "$A", names[-1]], special_tokens=list({*zip(names, ids, strict=True)})
            )
        hf.save_pretrained(os.fspath(folder))

    def decode(self, ids: Sequence[int], special: bool = False, after: Sequence[int] = ()) -> str:
        """Decodes `ids`. Pass the ids before them as `after` to keep a leading space, which SentencePiece drops.

        A run of an image's placeholders is written once.
        """
        ids = self.image_layout.collapsed(ids) if self.image_layout else ids
        context = [int(token) for token in after[-1:]]
        options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
        if context:
            head: str = self.hf.decode(context, **options)
            whole: str = self.hf.decode([*context, *map(int, ids)], **options)
            if whole.startswith(head):
                return whole[len(head) :]
        return str(self.hf.decode([int(token) for token in ids], **options))

    def render(self, prompt: Prompt, tools: Tools = None) -> str:
        """A prompt as text. A chat that ends with the assistant's words is left open for it to go on."""
        if isinstance(prompt, str):
            return prompt
        if prompt and prompt[-1]["role"] == "assistant":
            return self.render_chat(prompt, tools, continue_final_message=True)
        return self.render_chat(prompt, tools, add_generation_prompt=True)

    def count_tokens(self, prompts: list[str]) -> list[int]:
        """The length of each of the data's prompts, as `render` gave them."""
        if not self.hf.is_fast:
            return [len(self.started(self.encode_bare(prompt))) for prompt in prompts]
        layout = self.image_layout
        texts = list(map(layout.written, prompts)) if layout else prompts
        encodings = self.hf.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        if not layout:
            return [len(self.started(encoding.ids)) for encoding in encodings]
        return [
            len(self.started(self.encode_written(text) if ESCAPE in text else encoding.ids))
            + layout.added_tokens(prompt)
            for prompt, text, encoding in zip(prompts, texts, encodings, strict=True)
        ]

    def tokens_if_over(self, text: str, limit: int | None) -> int | None:
        """An estimate of the tokens of a text that is far over `limit`, for which only its beginning is tokenised."""
        return None if limit is None else long_text.tokens_if_over(self.encode_bare, text, limit)

    def abridged(self, text: str, keep: int | None) -> str:
        """A very long text without its middle. It has the same first and last `keep` tokens, and still has more."""
        return text if keep is None else long_text.without(text, self.gaps(text, keep))

    def gaps(self, text: str, keep: int) -> list[long_text.Gap]:
        """The ranges of characters that `abridged` leaves out."""
        return outside_marks(text, long_text.gaps(self.encode_bare, text, keep))

    def encode_prompt(
        self, prompt: Prompt, max_tokens: int | None = None, tools: Tools = None, context: int | None = None
    ) -> list[int]:
        """Encodes a prompt. Over `max_tokens`, text loses its beginning, and a chat its oldest words but no markup.

        Each of an image's placeholders is an `ImageToken`.
        One that is far over the model's `context` even then raises `FarTooLong`.
        """
        if not prompt:
            raise Refused(
                "the prompt is empty; a text column alone is read as a completion, so to sample from it "
                "set data.columns: {prompt: text}"
            )
        if max_tokens is None:
            if count := self.tokens_if_over(text := self.render(prompt, tools), context):
                raise FarTooLong(f"a prompt has about {count:,} tokens and the model's context is {context}")
            ids = self.started(self.encode_bare(text, images_in(prompt)))
        elif isinstance(prompt, str):
            ids = self.shorten_text(prompt, max_tokens)
        else:
            far_over = self.tokens_if_over(text := self.render(prompt, tools), max_tokens)
            if far_over or len(ids := self.started(self.encode_bare(text, images_in(prompt)))) > max_tokens:
                ids = self.prompt_ids(self.shorten_chat(prompt, max_tokens, tools), tools)
        if not ids:
            raise Refused(f"the prompt {str(prompt)[:80]!r} encodes to no tokens; fill it in or remove it")
        return ids

    def built_prompt_limit(self, prompt: Prompt, context: int | None, new_tokens: int) -> int | None:
        """The tokens to which a prompt that a flow built must be cut. None if it leaves room to sample as it is."""
        if context is None or not prompt:
            return None
        if not self.tokens_if_over(self.render(prompt), context) and len(self.prompt_ids(prompt, None)) < context:
            return None
        return max(context - new_tokens, 1)

    def encode_sequel(self, text: str, room: int | None = None, images: Iterable[ImageRef] = ()) -> list[int]:
        """Encodes text that follows other tokens, without the space that SentencePiece adds at a text's start.

        Of a text that is far over `room` tokens, it gives only enough to show that.
        `images` are those whose marks are in `text`.
        """
        text, images = self.abridged(text, room), list(images)
        head, whole = self.encode_bare("\n"), self.encode_bare("\n" + text, images)
        return whole[len(head) :] if whole[: len(head)] == head else self.encode_bare(text, images)

    def encode_bare(self, text: str, images: Iterable[ImageRef] | None = None) -> list[int]:
        """Encodes text, with no start token. Without the `images` of its marks, the ids are only fit for counting."""
        if layout := self.image_layout:
            return layout.expanded(self.encode_written(layout.written(text)), text, images)
        return self.encode_written(text)

    def encode_written(self, text: str) -> list[int]:
        """Encodes text in which `ImageLayout.written` has replaced the marks of any images."""
        if ESCAPE in text:
            return self.controls.encode(text)
        return list(self.hf(text, add_special_tokens=False, verbose=False)["input_ids"])

    def started(self, ids: list[int]) -> list[int]:
        """Returns `ids` with the start tokens, such as BOS, in front exactly once."""
        count = len(self.start)
        while count and ids[:count] == self.start:
            ids = ids[count:]
        return self.start + ids

    def prompt_ids(self, prompt: Prompt, tools: Tools) -> list[int]:
        return self.started(self.encode_bare(self.render(prompt, tools), images_in(prompt)))

    def render_chat(self, messages: Messages, tools: Tools, **options: bool) -> str:
        render = self.template.render_as_given if self.as_released else self.template.render
        return render(messages, tools or self.tools, **options)

    def is_closed(self, ids: list[int]) -> bool:
        """Whether nothing but white space follows the last end token."""
        ends = [i for i, token in enumerate(ids) if token in self.stop_ids or token in self.end]
        return bool(ends) and not self.decode(ids[ends[-1] + 1 :], special=True).strip()

    def example_end(self) -> list[int]:
        if not self.end and not self.stop_ids:
            raise Refused(f"{self.hf.name_or_path} has no end token; set eos_token in its tokenizer")
        return list(self.end or self.stop_ids[:1])

    def shorten_text(self, text: str, limit: int) -> list[int]:
        """The tokens of a text prompt, truncated to `limit`."""
        factors: list[float] = []
        if not self.tokens_if_over(text, limit):
            ids = self.encode_bare(self.abridged(text, limit))
        else:
            abridge = partial(self.abridged, keep=limit)
            parts, factors = truncation.abridge_rendered(text, limit, self._dividers.values(), abridge)
            ids = self._encode_parts(parts)
        ids = self.started(ids)
        return ids if len(ids) <= limit else truncation.shorten_text(ids, limit, self.start, self._dividers, factors)

    def shorten_chat(self, prompt: Messages, limit: int, tools: Tools) -> Messages:
        return truncation.shorten_chat(prompt, limit, lambda chat: self._count_unless_far_over(chat, limit, tools))

    def _count_unless_far_over(self, chat: Messages, limit: int, tools: Tools) -> int | None:
        text = self.render(chat, tools)
        return None if self.tokens_if_over(text, limit) else len(self.started(self.encode_bare(text)))

    @property
    def _dividers(self) -> dict[int, str]:
        """The special tokens that divide a rendered chat."""
        return self._run_template.learn(_added_tokens, self._reserved_ids)

    def _encode_parts(self, parts: list[str]) -> list[int]:
        """Encodes texts that alternate with special tokens. No token spans one, so a long chat is divided there."""
        ids: list[int] = []
        first = size = 0
        for at, part in enumerate(parts):
            size += len(part)
            if at == len(parts) - 1 or (at % 2 and size > _CALL_CHARACTERS):
                ids += self.encode_bare("".join(parts[first : at + 1]))[bool(first) :]
                first, size = at, 0
        return ids


def _added_tokens(template: ChatTemplate, reserved_ids: tuple[int, ...]) -> dict[int, str]:
    added = template.hf.added_tokens_decoder.items()  # in some vocabularies, runs of spaces too
    others = {template.hf.unk_token_id, *reserved_ids}
    return {i: token.content for i, token in added if token.content.strip() and i not in others}


def _chat_opening(template: ChatTemplate) -> str:
    """The markup with which the template begins a chat, such as `[INST]`, less any start token."""
    opening = template.probe([QUESTION]).partition(QUESTION["content"])[0]
    return opening.removeprefix(template.hf.bos_token or "").strip()
