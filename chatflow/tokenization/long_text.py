"""Keeps a text that is far too long from being tokenised whole, which takes some hundred bytes for each character.

A text's length alone does not bound its tokens: a tokenizer may drop white space, or have one token for a word of any
length. So the tokens are counted a piece at a time, from either end, until there are enough.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache

Encode = Callable[[str], list[int]]
Gap = tuple[int, int]  # a range of characters

# In a run such as "aaaa…", where tokens begin depends on where the run began. The usual periods and lengths of tokens
# divide this number, so a run can lose any multiple of it.
_PERIOD = 2**7 * 3**2 * 5 * 7
_RUN_START = 256  # characters of a run that stay, since its first token may differ from the others
_CUT_TOKENS = 200  # the most that cutting a piece out of a text adds to its tokens, as in two words of 100 letters
_CHARACTERS_A_TOKEN = 4


def tokens_if_over(encode: Encode, text: str, limit: int) -> int | None:
    """An estimate of the tokens of a text that is sure to have more than `limit`. None if it must be tokenised."""
    if not _is_long(text, limit):
        return None
    reach, tokens = _reach(_counter(encode), _pieces(text, limit), limit)
    return max(tokens * len(text) // reach, limit + 1) if reach < len(text) else None


def gaps(encode: Encode, text: str, keep: int) -> list[Gap]:
    """What can be left out of `text`, with no change to its first and last `keep` tokens. The gaps are in order."""
    if not _is_long(text, 2 * keep):
        return []
    count = _counter(encode)
    start, _ = _reach(count, _pieces(text, keep), keep)
    stop = len(text) - _reach(count, _pieces(text, keep, from_end=True), keep)[0] if start < len(text) else 0
    if stop <= start:
        return list(_without_tokens(count, text, 0, len(text)))
    # The end is tokenised as before if it starts at a word's start, or a multiple of the period into its word.
    words = text[:stop].rsplit(None, 1)
    word = len(words[0]) if len(words) == 2 else 0
    inside = max(start, word + _RUN_START)
    end = inside + max(stop - inside, 0) // _PERIOD * _PERIOD
    found = [*_without_tokens(count, text, 0, start), (start, word), (inside, end)]
    return [gap for gap in (*found, *_without_tokens(count, text, end, len(text))) if gap[0] < gap[1]]


def without(text: str, omitted: Iterable[Gap]) -> str:
    edges = [0, *(edge for gap in omitted for edge in gap), len(text)]
    return "".join(text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))


def position_without(position: int, omitted: Iterable[Gap]) -> int:
    """Where a position in a text is once the gaps are left out."""
    return position - sum(min(position, stop) - start for start, stop in omitted if start < position)


def _piece_size(tokens: int) -> int:
    return _PERIOD if tokens > 1024 else _PERIOD // 8


def _is_long(text: str, tokens: int) -> bool:
    return len(text) > _CHARACTERS_A_TOKEN * tokens + 3 * _piece_size(tokens)


def _pieces(text: str, tokens: int, from_end: bool = False) -> Iterator[str]:
    """Pieces that double up to `_PERIOD` characters, since a text may have few tokens in a small one."""
    done, size = 0, _piece_size(tokens)
    while done < len(text):
        yield text[max(len(text) - done - size, 0) : len(text) - done] if from_end else text[done : done + size]
        done, size = done + size, min(2 * size, _PERIOD)


def _counter(encode: Encode) -> Callable[[str], int]:
    return cache(lambda piece: len(encode(piece)))


def _reach(count: Callable[[str], int], pieces: Iterable[str], limit: int) -> tuple[int, int]:
    """The characters and tokens of the first pieces that are sure to have more than `limit` tokens, or else of all."""
    characters = tokens = sure = 0
    for piece in pieces:
        characters, tokens = characters + len(piece), tokens + count(piece)
        if (sure := sure + max(count(piece) - _CUT_TOKENS, 0)) > limit:
            break
    return characters, tokens


def _without_tokens(count: Callable[[str], int], text: str, start: int, stop: int) -> Iterator[Gap]:
    """The repeated pieces that add no token, as in a run of spaces or in one unknown word for BERT's tokenizer."""
    for at in range(start + _PERIOD, stop - 2 * _PERIOD, _PERIOD):
        piece = text[at : at + _PERIOD]
        if text.startswith(piece * 3, at - _PERIOD) and count(piece * 2) == count(piece):
            yield at, at + _PERIOD
