"""Keeps text from becoming control tokens, such as `<|im_end|>`, with which it could forge a turn.

Text goes through a chat template before it is tokenised, and by then nothing tells the template's control tokens from
those that the text spells. So `escape` puts `ESCAPE` inside each of the latter, and `encode` takes it out again.
"""

import json
import re
import uuid
from collections.abc import Collection
from functools import cached_property
from typing import Any

from chatflow.tokenization.template import ANSWER, CALLING, QUESTION, RESULT, ChatTemplate

ESCAPE = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's internal use
_REASONING_TAGS = {"<think>", "</think>"}


class ControlTokens:
    """The tokens that give a chat its structure: special tokens, end tokens, and those between a template's turns."""

    def __init__(self, template: ChatTemplate, stop_ids: Collection[int]) -> None:
        self._hf = hf = template.hf
        added = {token.content: (index, token.special) for index, token in hf.added_tokens_decoder.items()}

        def written(*chat: Any) -> set[str]:
            text = template.probe(chat, add_generation_prompt=True)
            return {name for name in added if name in text}

        # The tags of reasoning and of calls are the model's own words, inside its turn.
        between = written(QUESTION, ANSWER, QUESTION) | written({"role": "system", "content": "?"}, QUESTION)
        between |= written(QUESTION, CALLING, RESULT) - written(QUESTION, CALLING)
        between -= _REASONING_TAGS
        named = {*stop_ids, *hf.all_special_ids}
        self.ids: dict[str, int] = {
            name: index
            for name, (index, special) in added.items()
            if (special or index in named or name in between) and len(name.strip()) > 1
        }
        names = "|".join(map(re.escape, sorted(self.ids, key=len, reverse=True))) or "(?!)"
        self.pattern = re.compile(names)
        self._starts = re.compile(f"(?={names})(.)", re.DOTALL)  # which also finds tokens that overlap
        self._alias = f"{ESCAPE}{uuid.uuid4().hex}"

    def escape(self, text: str) -> str:
        return self._starts.sub(rf"\1{ESCAPE}", text) if self.pattern.search(text) else text

    def encode(self, text: str) -> list[int]:
        """Encodes escaped text. Apart from the escaped tokens, the ids are those of the text as it was before."""
        if not self._hf.is_fast:
            return self._encode_by_pieces(text)
        aliased = re.sub(f"{self.pattern.pattern}|{ESCAPE}", lambda found: self._aliases.get(found[0], ""), text)
        return list(self._twin.encode(aliased, add_special_tokens=False).ids)

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return {name: f"{self._alias}{index}{ESCAPE}" for name, index in self.ids.items()}

    @cached_property
    def _twin(self) -> Any:
        """The same tokenizer, in which each control token has a name that no text can guess."""
        from tokenizers import Tokenizer as Backend

        aliases, settings = self._aliases, json.loads(self._hf.backend_tokenizer.to_str())
        for token in settings["added_tokens"]:
            if token["content"] in aliases:
                token["content"] = aliases[token["content"]]
        model = settings["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {aliases.get(piece, piece): index for piece, index in model["vocab"].items()}
        else:  # a Unigram model, which would find a control token among its own pieces
            model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if aliases.keys().isdisjoint((*pair, "".join(pair)))]
        if "unk_token" in model:
            model["unk_token"] = aliases.get(model["unk_token"], model["unk_token"])
        return Backend.from_str(json.dumps(settings | {"post_processor": None, "truncation": None, "padding": None}))

    def _encode_by_pieces(self, text: str) -> list[int]:
        """For a tokenizer that is written in Python, and so cannot be copied under other names."""
        ids: list[int] = []
        for at, piece in enumerate(re.split(f"({self.pattern.pattern})", text)):
            if at % 2:
                ids.append(self.ids[piece])
            elif piece:
                options = {"add_special_tokens": False, "split_special_tokens": ESCAPE in piece, "verbose": False}
                ids += self._hf(piece.replace(ESCAPE, ""), **options)["input_ids"]
        return ids
