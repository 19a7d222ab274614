"""Tells the added tokens in a sampled turn, such as `<think>`, from ordinary tokens that spell the same text."""

import bisect
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from chatflow.tokenization.template import ChatTemplate
from chatflow.tokenization.tokenizer import Tokenizer

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


@dataclass(frozen=True)
class DecodedTurn:
    """A turn that was decoded with its special tokens."""

    text: str
    starts: list[int] | None
    """Where in `text` each added token that is a `TAG` begins, or None if that cannot be told."""
    hidden: re.Pattern[str]

    def is_token(self, start: int, end: int) -> bool:
        """Whether one of those tokens begins in `text[start:end]`."""
        starts = self.starts or []
        return bisect.bisect_left(starts, start) < bisect.bisect_left(starts, end)

    def without_special(self, start: int, end: int) -> str:
        """`text[start:end]` without its special tokens. Ordinary tokens that spell one stay."""

        def kept(found: re.Match[str]) -> str:
            at, can_tell = start + found.start(), self.starts is not None and TAG.fullmatch(found[0])
            return found[0] if can_tell and not self.is_token(at, at + 1) else ""

        return self.hidden.sub(kept, self.text[start:end])


class AddedTokens:
    """The added tokens of a tokenizer. `AddedTokens.of` makes one for each."""

    def __init__(self, template: ChatTemplate, stop_ids: tuple[int, ...]) -> None:
        added = template.hf.added_tokens_decoder
        self.texts: dict[int, str] = {index: token.content for index, token in added.items() if token.content.strip()}
        hidden = [token.content for index, token in added.items() if token.special or index in stop_ids]
        self.hidden = re.compile("|".join(map(re.escape, sorted(hidden, key=len, reverse=True))) or "(?!)")
        """Matches the special tokens and the stop tokens."""

    @staticmethod
    def of(tokenizer: Tokenizer) -> "AddedTokens":
        return tokenizer.template.learn(AddedTokens, tokenizer.stop_ids)

    def decode(self, tokenizer: Tokenizer, tokens: Sequence[int], before: Sequence[int]) -> DecodedTurn:
        """Decodes the turn `tokens`, which follows the tokens `before`."""
        text = tokenizer.decode(tokens, True, before)
        starts, pieces, size, previous = [], [], 0, before
        for is_added, group in itertools.groupby(tokens, self.texts.__contains__):
            run = list(group)
            for piece in [self.texts[token] for token in run] if is_added else [tokenizer.decode(run, True, previous)]:
                if is_added and TAG.fullmatch(piece):
                    starts.append(size)
                pieces.append(piece)
                size += len(piece)
            previous = run
        return DecodedTurn(text, starts if "".join(pieces) == text else None, self.hidden)
