"""The columns of a batch of sequences, whether sampled or read from the data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chatflow.data.batch import Batch
from chatflow.data.names import FIELDS, aside, is_sequence
from chatflow.models.rows import TokenRow
from chatflow.records.errors import RunFailed
from chatflow.records.header import RowId
from chatflow.tokenization.tokenizer import Tokenizer


def sample_ids(prompts: Sequence[RowId], n: int) -> list[RowId]:
    """A lone sample keeps its prompt's id, so that it can be the baseline of a larger group."""
    return list(prompts) if n == 1 else [(*prompt, index) for prompt in prompts for index in range(n)]


def sequence_record(
    source: Mapping[Any, Any], tokens: NDArray[np.int64], mask: NDArray[np.bool_], tokenizer: Tokenizer, **sampled: Any
) -> dict[Any, Any]:
    """One sequence's columns, after those of the row that it came from."""
    start = int(mask.argmax()) if mask.any() else len(tokens)
    end = len(mask) - int(mask[::-1].argmax())  # a chat template may write a newline after the end token
    prompt, completion = tokens[:start].tolist(), tokens[start:end].tolist()
    renames = {} if is_sequence(source) else aside(source)
    return {
        **{renames.get(name, name): value for name, value in source.items()},
        **dict.fromkeys(FIELDS),
        "tokens": tokens,
        "mask": mask,
        "length": int(mask.sum()),
        "prompt_ids": tokens[:start],
        "completion_ids": tokens[start:end],
        "text": tokenizer.decode(completion, after=prompt),
        "raw_prompt": tokenizer.decode(prompt, special=True),
        "raw_text": tokenizer.decode(completion, special=True, after=prompt),
        **sampled,
    }


def token_counts(batch: Batch) -> tuple[int, ...]:
    """The length of each sequence, by which the driver balances ranks. Other batches have none."""
    return tuple(map(len, batch["tokens"])) if is_sequences(batch) else ()


def is_sequences(value: Any) -> bool:
    """Whether this is a batch as `generate` and `encode` make them."""
    if not isinstance(value, Batch) or "sampled_by" not in value or "tokens" not in value:
        return False
    return not len(value) or any(hasattr(tokens, "dtype") for tokens in value["tokens"])


def token_rows(seqs: Any) -> list[TokenRow]:
    if not len(seqs):
        return []
    if not isinstance(seqs, Batch) or "mask" not in seqs:
        raise RunFailed("this method takes sequences: pass it the result of `generate` or `encode`")
    return [TokenRow(*row) for row in zip(seqs["tokens"], seqs["mask"], strict=True)]
