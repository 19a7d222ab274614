"""Finds a dataset's over-long prompts, tokenising only those whose size in bytes leaves it open."""

import math
import statistics
import unicodedata
from dataclasses import dataclass
from typing import Any

from chatflow.data.dataset import Dataset
from chatflow.records.errors import Refused
from chatflow.tokenization.tokenizer import Prompt, Tokenizer, Tools

_SAMPLE = 1000
_BATCH_CHARACTERS = 1 << 19


@dataclass(frozen=True)
class PromptLengths:
    too_long: dict[int, int]
    """The tokens of every prompt over the limit, by row index, in order."""
    sampled: int
    """How many evenly spaced prompts the figures below are taken from."""
    shortest: int
    median: float
    longest: int
    """Of the sample and of `too_long`."""


def measure_prompts(
    tokenizer: Tokenizer, dataset: Dataset, limit: int | None, offline: bool = False, tools: Tools = None
) -> PromptLengths:
    """Finds every prompt over `limit` tokens. Only `offline` data may have empty prompts."""
    stride = math.ceil(len(dataset) / _SAMPLE)
    most = math.inf if limit is None else limit
    bound = _UpperBound(tokenizer, tools)
    too_long: dict[int, int] = {}
    sample: list[int] = []
    waiting: dict[int, str] = {}

    def measure_waiting() -> None:
        for index, ids in zip(waiting, tokenizer.encode_rendered(list(waiting.values())), strict=True):
            if not ids and not offline:
                raise Refused(f"{dataset.where(index)}: the prompt encodes to no tokens; remove the row")
            if len(ids) > most:
                too_long[index] = len(ids)
            if index % stride == 0:
                sample.append(len(ids))
        waiting.clear()

    size = 0
    for index, row in enumerate(dataset.scan(("prompt",))):
        prompt = row["prompt"]
        try:
            if not prompt and not offline:
                tokenizer.encode_prompt(prompt)  # refuses, with the way out
            if index % stride and (tokens := bound(prompt)) is not None and tokens <= most:
                continue
            waiting[index] = tokenizer.render(prompt, tools)
        except Refused as error:
            raise Refused(f"{dataset.where(index)}: {error}") from None
        size += len(waiting[index])
        if size > _BATCH_CHARACTERS:
            measure_waiting()
            size = 0
    if waiting:
        measure_waiting()
    longest = max([*sample, *too_long.values()])
    return PromptLengths(too_long, len(sample), min(sample), statistics.median(sample), longest)


class _UpperBound:
    """No fewer than a prompt's tokens, since a token holds at least a byte. None where there is no proof."""

    def __init__(self, tokenizer: Tokenizer, tools: Tools) -> None:
        self._tokenizer, self._tools = tokenizer, tools
        self._around_text = len(tokenizer.encode_rendered([""])[0]) + 1  # SentencePiece adds a space
        self._around_chat: dict[tuple[str, ...], int | None] = {}

    def __call__(self, prompt: Prompt) -> int | None:
        if isinstance(prompt, str):
            return _bytes(prompt) + self._around_text
        if any(len(message) != 2 for message in prompt):
            return None
        roles = tuple(message["role"] for message in prompt)
        if roles not in self._around_chat:
            self._around_chat[roles] = self._template_tokens(roles)
        around = self._around_chat[roles]
        return None if around is None else around + sum(_bytes(message["content"]) for message in prompt)

    def _template_tokens(self, roles: tuple[str, ...]) -> int | None:
        """What the template adds to a chat of these roles, if it copies each message once, as it is."""
        probes = [f'p{index}"<é\n\\q' for index in range(len(roles))]
        chat: list[dict[str, Any]] = [{"role": r, "content": p} for r, p in zip(roles, probes, strict=True)]
        try:
            rest = self._tokenizer.render(chat, self._tools)
        except Refused:
            return None
        pieces = []
        for probe in probes:
            if rest.count(probe) != 1:
                return None
            piece, _, rest = rest.partition(probe)
            pieces.append(piece)
        # Tokens can form otherwise at each of a message's two edges.
        return sum(map(len, self._tokenizer.encode_rendered([*pieces, rest]))) + 8 * len(roles)


def _bytes(text: str) -> int:
    if text.isascii():
        return len(text)
    # A tokenizer may normalise first, which can lengthen a text.
    return max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))
