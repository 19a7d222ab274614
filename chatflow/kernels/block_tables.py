"""Where the keys and values of one forward pass are in a paged KV cache."""

from typing import NamedTuple

from torch import Tensor


class BlockTables(NamedTuple):
    """The layout of spans, each of which is the newest tokens of one sequence. All tensors are int32, on the device.

    A sequence's blocks are those of its prompt and then its own. Its own tokens begin a new block, so that the samples
    of a prompt share even the prompt's last, partly filled block. The token at `position` is thus at index
    `position + gap * (position >= prompt_length)` of the blocks laid end to end, where
    `gap = -prompt_length % block_size`.
    """

    blocks: Tensor
    """[spans, most blocks]. Entries beyond a sequence's last block are 0."""
    prompt_lengths: Tensor
    """[spans]. While a prompt is itself computed in parts, this may exceed the span's length."""
    lengths: Tensor
    """[spans]: the sequence's tokens up to the span's end, all of which are in the cache. At least the span's size."""
    query_starts: Tensor
    """[spans + 1]: where each span begins among the pass's tokens, and then their number."""
    longest_query: int
    """The most tokens in a span, which is 1 in a decode step."""
