"""Measures a dataset's prompts in tokens, and finds those over the limit."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from chatflow.data.dataset import Dataset
from chatflow.records.errors import Refused
from chatflow.tokenization.tokenizer import Tokenizer

_BATCH_CHARACTERS = 1 << 19  # of text in one call of the tokenizer


@dataclass(frozen=True)
class PromptLengths:
    """A summary of the lengths of all of a dataset's prompts, in tokens."""

    too_long: dict[int, int]
    """The length of every prompt over the limit, by row index, in order."""
    shortest: int
    median: float
    longest: int


def measure_prompts(tokenizer: Tokenizer, dataset: Dataset, limit: int | None, offline: bool = False) -> PromptLengths:
    """Tokenises every prompt, and finds those over `limit`. Only `offline` data may have empty prompts."""
    batches = _rendered_batches(tokenizer, dataset, offline)
    lengths = np.fromiter((len(ids) for texts in batches for ids in tokenizer.encode_rendered(texts)), np.int32)
    if not offline and not lengths.all():
        raise Refused(f"{dataset.where(int(lengths.argmin()))}: the prompt encodes to no tokens; remove the row")
    too_long = {} if limit is None else {int(at): int(lengths[at]) for at in np.flatnonzero(lengths > limit)}
    return PromptLengths(too_long, int(lengths.min()), float(np.median(lengths)), int(lengths.max()))


def _rendered_batches(tokenizer: Tokenizer, dataset: Dataset, offline: bool) -> Iterator[list[str]]:
    """Yields the prompts as the model reads them, in order, in batches of bounded size."""
    texts: list[str] = []
    characters = 0
    for index, row in enumerate(dataset.scan(("prompt",))):
        try:
            if not row["prompt"] and not offline:
                tokenizer.encode_prompt(row["prompt"])  # raises, with advice for an empty prompt
            texts.append(tokenizer.render(row["prompt"]))
        except Refused as error:
            raise Refused(f"{dataset.where(index)}: {error}") from None
        characters += len(texts[-1]) + 1  # so that empty prompts fill a batch too
        if characters > _BATCH_CHARACTERS:
            yield texts
            texts, characters = [], 0
    if texts:
        yield texts
