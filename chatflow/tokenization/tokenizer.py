"""Turns prompts and observations into token ids, with each special token where it belongs."""

import copy
import hashlib
import json
import os
import uuid
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from chatflow.records.errors import Refused
from chatflow.tokenization import truncation

Messages = truncation.Messages
Prompt = str | Messages
Tools = Sequence[Mapping[str, Any]] | None


class Tokenizer:
    """A wrapper around a transformers tokenizer, `hf`. Input that cannot be encoded raises `Refused`."""

    def __init__(self, hf: Any, model_stop_ids: Sequence[int] = ()) -> None:
        self.hf = hf
        own = [] if hf.eos_token_id is None else [hf.eos_token_id]
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys([*own, *model_stop_ids]))
        # What the tokenizer puts around a text, such as [CLS] and [SEP]. Its attributes do not say.
        bare, whole = self.encode_bare("a"), list(hf("a")["input_ids"])
        at = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
        self.start: list[int] = whole[:at]
        self.end: list[int] = whole[at + len(bare) :]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Tokenizer":
        from transformers import AutoTokenizer

        path = os.fspath(path)
        try:
            hf = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        except Exception as error:  # transformers raises many kinds, for names, networks and files alike
            raise Refused(f"cannot load a tokenizer from {path}: {error}") from None
        if len(hf) <= len(hf.all_special_ids) + 1:  # without files, transformers builds an empty one
            raise Refused(f"{path} has no tokenizer files; save the model's tokenizer into that folder")
        return cls(hf, _model_stop_ids(path))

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
        """Decodes `ids`. Pass the ids before them as `after` to keep a leading space, which SentencePiece drops."""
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

    def encode_rendered(self, texts: Sequence[str]) -> list[list[int]]:
        """Encodes prompts that `render` gave, in one batch."""
        encoded = self.hf(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [self.started(list(ids)) for ids in encoded["input_ids"]]

    def encode_prompt(self, prompt: Prompt, max_tokens: int | None = None, tools: Tools = None) -> list[int]:
        """Encodes a prompt. Over `max_tokens`, text loses its beginning, and a chat its oldest words but no markup."""
        if not prompt:
            raise Refused(
                "the prompt is empty; a text column alone is read as a completion, so to sample from it "
                "set data.columns: {prompt: text}"
            )
        ids = self.prompt_ids(prompt, tools)
        if max_tokens is not None and len(ids) > max_tokens:
            if isinstance(prompt, str):
                ids = self.shorten_text(ids, max_tokens)
            else:
                ids = self.prompt_ids(self.shorten_chat(prompt, max_tokens, tools), tools)
        if not ids:
            raise Refused(f"the prompt {str(prompt)[:80]!r} encodes to no tokens; fill it in or remove it")
        return ids

    def encode_sequel(self, text: str) -> list[int]:
        """Encodes text that follows other tokens, without the space that SentencePiece adds at a text's start."""
        head, whole = self.encode_bare("\n"), self.encode_bare("\n" + text)
        return whole[len(head) :] if whole[: len(head)] == head else self.encode_bare(text)

    def encode_replies(self, chat: Messages, tools: Tools, last_token: int) -> list[int]:
        """Encodes what the template writes between the assistant's last turn and its next one.

        That last turn, which ended in `last_token`, keeps its sampled ids and is not encoded again. So it does not
        matter if the template rewrites earlier turns.
        """
        at = max(index for index, message in enumerate(chat) if message["role"] == "assistant")
        mark = uuid.uuid4().hex
        text = self.render([*chat[:at], {"role": "assistant", "content": mark}, *chat[at + 1 :]], tools)
        if mark not in text:
            raise Refused(f"the chat template of {self.hf.name_or_path} leaves out the assistant's earlier turns")
        ids = self.encode_sequel(text.rpartition(mark)[2])
        end = next((i for i, token in enumerate(ids) if token in self.stop_ids), None)
        closed = last_token in self.stop_ids and end is not None and not self.decode(ids[:end], special=True).strip()
        return ids[(end or 0) + 1 :] if closed else ids

    def encode_bare(self, text: str) -> list[int]:
        return list(self.hf(text, add_special_tokens=False, verbose=False)["input_ids"])

    def started(self, ids: list[int]) -> list[int]:
        """Returns `ids` with the start tokens, such as BOS, in front exactly once."""
        count = len(self.start)
        while count and ids[:count] == self.start:
            ids = ids[count:]
        return self.start + ids

    def prompt_ids(self, prompt: Prompt, tools: Tools) -> list[int]:
        return self.started(self.encode_bare(self.render(prompt, tools)))

    def render_chat(self, messages: Messages, tools: Tools, **options: bool) -> str:
        if not self.hf.chat_template:
            raise Refused(
                f"the prompt is a list of messages, but {self.hf.name_or_path} has no chat template; "
                "use a chat model, or prompts that are text"
            )
        try:
            chat = [dict(message) for message in messages]
            offered = list(tools) if tools else None
            return str(self.hf.apply_chat_template(chat, tools=offered, tokenize=False, **options))
        except Exception as error:  # a template is a program, and may raise anything
            raise Refused(f"the chat template of {self.hf.name_or_path} rejects it: {error}") from None

    def example_end(self) -> list[int]:
        if not self.end and not self.stop_ids:
            raise Refused(f"{self.hf.name_or_path} has no end token; set eos_token in its tokenizer")
        return list(self.end or self.stop_ids[:1])

    def shorten_text(self, ids: list[int], limit: int) -> list[int]:
        added = self.hf.added_tokens_decoder.items()  # in some vocabularies, runs of spaces too
        special = {i for i, token in added if token.content.strip() and i != self.hf.unk_token_id}
        return truncation.shorten_text(ids, limit, self.start, special)

    def shorten_chat(self, prompt: Messages, limit: int, tools: Tools) -> Messages:
        return truncation.shorten_chat(prompt, limit, lambda chat: len(self.prompt_ids(chat, tools)))


def _model_stop_ids(path: str) -> list[int]:
    from transformers.utils import cached_file

    ids: list[int] = []
    for name in ("config.json", "generation_config.json"):
        try:
            found = cached_file(path, name)
        except OSError:  # either file is optional
            continue
        if found is None:
            continue
        try:
            with open(found, encoding="utf-8-sig") as file:
                settings = json.load(file)
        except ValueError as error:
            raise Refused(f"{found}: not valid JSON: {error}") from None
        for section in (settings, settings.get("text_config") or {}):
            value = section.get("eos_token_id")
            ids += [] if value is None else value if isinstance(value, list) else [value]
    return ids
