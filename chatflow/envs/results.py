"""Cuts tool results that are too long, and says so at their end."""

from collections.abc import Callable, Sequence

from chatflow.tokenization.tokenizer import Tokenizer

_NOTE = "\n[cut: {} more characters]"


class _Result:
    """A result's text, of which only the first `most` tokens or so are ever tokenised."""

    def __init__(self, tokenizer: Tokenizer, text: str, most: int) -> None:
        self._tokenizer, self._text = tokenizer, text
        size = 8 * most + 64
        while len(ids := tokenizer.encode_bare(tokenizer.plain(text[:size]))) <= most + 8 and size < len(text):
            size *= 4
        self._ids = ids

    def cut(self, tokens: int) -> str:
        if len(self._ids) <= tokens:
            return self._text
        kept = len(self._tokenizer.decode(self._ids[:tokens], special=True).rstrip("\ufffd"))
        return self._text[:kept] + _NOTE.format(len(self._text) - kept) if kept < len(self._text) else self._text


def cut_results(
    tokenizer: Tokenizer, texts: Sequence[str], limit: int | None, room: int | None, size: Callable[[list[str]], int]
) -> list[str]:
    """Cuts each result to `limit` tokens, and then the longest ones until the `size` of all is within `room`.

    `size` counts the tokens of the observation that holds them. If nothing fits, each is as short as it can be.
    """
    bounds = [bound for bound in (limit, room) if bound is not None]
    if not bounds:
        return list(texts)
    most = max(min(bounds), 0)
    results = [_Result(tokenizer, text, most) for text in texts]
    longest = [result.cut(most) for result in results] if limit == most else list(texts)

    def within(tokens: int) -> list[str]:
        # A result that is shorter than the note stays whole.
        return [min(whole, result.cut(tokens), key=len) for whole, result in zip(longest, results, strict=True)]

    if room is None or size(within(most)) <= room:
        return within(most)
    fits, too_many = 0, most
    while too_many - fits > max(1, fits // 50):  # each try tokenises the observation, so 2% is near enough
        middle = (fits + too_many) // 2
        fits, too_many = (middle, too_many) if size(within(middle)) <= room else (fits, middle)
    return within(fits)
