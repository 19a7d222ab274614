"""The columns of a batch of sequences, whether sampled or read from the data."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chatflow.data.batch import Batch, columns_of
from chatflow.data.branches import BRANCHES, Branch, branches_in, without_branches
from chatflow.data.image_tokens import IMAGES, PlacedImage, PlacedImages, sharing_keys, with_placed_images
from chatflow.data.names import FIELDS, aside, is_sequence
from chatflow.data.routing import routings_of, without_routing
from chatflow.models.prefixes import common_prefix, prefix_order
from chatflow.models.rows import TokenRow
from chatflow.records.errors import RunFailed
from chatflow.records.header import RowId
from chatflow.tokenization.tokenizer import Tokenizer


def sample_ids(prompts: Sequence[RowId], n: int) -> list[RowId]:
    """A lone sample keeps its prompt's id, so that it can be the baseline of a larger group."""
    return list(prompts) if n == 1 else [(*prompt, index) for prompt in prompts for index in range(n)]


def sequence_record(
    source: Mapping[Any, Any],
    tokens: NDArray[np.int64],
    mask: NDArray[np.bool_],
    tokenizer: Tokenizer,
    images: tuple[PlacedImage, ...] = (),
    **sampled: Any,
) -> dict[Any, Any]:
    """One sequence's columns, after those of the row that it came from."""
    start = int(mask.argmax()) if mask.any() else len(tokens)
    end = len(mask) - int(mask[::-1].argmax())  # a chat template may write a newline after the end token
    prompt, completion = tokens[:start].tolist(), tokens[start:end].tolist()
    renames = {} if is_sequence(source) else aside(source)
    record = {
        **{renames.get(name, name): value for name, value in without_routing(without_branches(source)).items()},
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
    return with_placed_images(record, images)


def token_counts(batch: Batch) -> tuple[int, ...]:
    """The length of each sequence, by which the driver balances ranks. Other batches have none."""
    if not is_sequences(batch):
        return ()
    rows = zip(batch["tokens"], _forked(batch), strict=True)
    return tuple(_distinct_tokens(branches) if branches else len(tokens) for tokens, branches in rows)


def _distinct_tokens(branches: Sequence[Branch]) -> int:
    """The tokens of the branches' prefix tree."""
    return sum(len(branch.tokens) for branch in branches) - sum(_repeated_tokens(branches))


def _repeated_tokens(branches: Sequence[Branch]) -> list[int]:
    """How many of its first tokens each branch must leave out, so that each token of their prefix tree comes once."""
    repeated = [0] * len(branches)
    keys = [sharing_keys(branch.tokens, branch.images) for branch in branches]
    for previous, at in itertools.pairwise(prefix_order(keys)):
        repeated[at] = common_prefix(keys[previous], keys[at])
    return repeated


def is_sequences(value: Any) -> bool:
    """Whether this is a batch as `generate` and `encode` make them."""
    if not isinstance(value, Batch) or "sampled_by" not in value or "tokens" not in value:
        return False
    return not len(value) or any(hasattr(tokens, "dtype") for tokens in value["tokens"])


def token_rows(seqs: Any, sampler: str | None = None) -> list[TokenRow]:
    """The rows that the model `sampler` has sampled come with its choice of experts, if it recorded that."""
    if not len(seqs):
        return []
    if not isinstance(seqs, Batch) or "mask" not in seqs:
        raise RunFailed("this method takes sequences: pass it the result of `generate` or `encode`")
    choices = [
        routing.each if routing and seqs["sampled_by"][at] == sampler else ()
        for at, routing in enumerate(routings_of(seqs))
    ]
    return list(map(_token_row, seqs["tokens"], seqs["mask"], _images(seqs), _forked(seqs), choices))


def _token_row(
    tokens: NDArray[np.int64],
    mask: NDArray[np.bool_],
    images: tuple[PlacedImage, ...],
    branches: Sequence[Branch],
    choices: Sequence[NDArray[Any]],
) -> TokenRow:
    routings = [choice if len(choice) else None for choice in choices] or [None] * (len(branches) or 1)
    if not branches:
        return TokenRow(tokens, mask, routing=routings[0], images=images)
    parts = zip(branches, routings, _repeated_tokens(branches), strict=True)
    rows = (
        TokenRow(branch.tokens, branch.mask, routing=own, uncounted=repeated, images=branch.images)
        for branch, own, repeated in parts
    )
    return TokenRow(tokens, mask, branches=tuple(rows), images=images)


def _images(seqs: Batch) -> list[tuple[PlacedImage, ...]]:
    columns = [column for name, column in columns_of(seqs).items() if str(name).startswith(IMAGES)]
    found = ([column[at] for column in columns if isinstance(column[at], PlacedImages)] for at in range(len(seqs)))
    return [placed[0].each if placed else () for placed in found]


def _forked(seqs: Batch) -> list[tuple[Branch, ...]]:
    """Each row's branches, if it has more than one."""
    found = map(branches_in, seqs[BRANCHES] if BRANCHES in seqs else [None] * len(seqs))
    return [branches if len(branches) > 1 else () for branches in found]
