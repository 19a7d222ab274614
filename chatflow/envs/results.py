"""Cuts tool results that are too long, and says so at their end. An image is kept whole, or left out."""

from collections.abc import Callable, Sequence

from chatflow.data.images import text_of
from chatflow.envs.content import Content, image_parts, joined
from chatflow.tokenization.tokenizer import Tokenizer


class _Result:
    """A tool result that can be cut to any length up to `most` tokens. The rest of its text is never tokenised."""

    def __init__(self, tokenizer: Tokenizer, content: Content, most: int) -> None:
        self._tokenizer, self._content, self._text = tokenizer, content, text_of(content)
        self._image_tokens = [tokenizer.image_tokens(part["image"]) for part in image_parts(content)]
        size = 8 * most + 64
        while len(ids := tokenizer.encode_bare(tokenizer.plain(self._text[:size]))) <= most + 8:
            if size >= len(self._text):
                break
            size *= 4
        self._ids = ids

    def cut(self, tokens: int) -> Content:
        """The result in about `tokens` tokens. Each image that fits stays, and the text's beginning gets the rest."""
        fitting = []
        for needed in self._image_tokens:
            fitting.append(needed <= tokens)
            tokens -= needed * fitting[-1]
        kept = len(self._text)
        if len(self._ids) > tokens:
            kept = min(len(self._tokenizer.decode(self._ids[:tokens], special=True).rstrip("\ufffd")), kept)
        if kept == len(self._text) and all(fitting):
            return self._content
        return joined([*self._shortened(kept, fitting), _note(len(self._text) - kept, fitting.count(False))])

    def _shortened(self, characters: int, fitting: Sequence[bool]) -> list[Content]:
        if isinstance(self._content, str):
            return [self._content[:characters]]
        stays, pieces = iter(fitting), list[Content]()
        for part in self._content:
            if part["type"] == "text":
                pieces.append(part["text"][:characters])
                characters = max(characters - len(part["text"]), 0)
            elif next(stays):
                pieces.append([part])
        return pieces


def cut_results(
    tokenizer: Tokenizer,
    contents: Sequence[Content],
    limit: int | None,
    room: int | None,
    size: Callable[[list[Content]], int],
) -> list[Content]:
    """Cuts each result to `limit` tokens, and then the longest ones until the `size` of all is within `room`.

    `size` counts the tokens of the observation that holds them. If nothing fits, each is as short as it can be.
    """
    bounds = [bound for bound in (limit, room) if bound is not None]
    if not bounds:
        return list(contents)
    most = max(min(bounds), 0)
    results = [_Result(tokenizer, content, most) for content in contents]
    longest = [result.cut(most) for result in results] if limit == most else list(contents)

    def within(tokens: int) -> list[Content]:
        # A result that is shorter than the note stays whole.
        return [min(whole, result.cut(tokens), key=_extent) for whole, result in zip(longest, results, strict=True)]

    if room is None or size(within(most)) <= room:
        return within(most)
    fits, too_many = 0, most
    while too_many - fits > max(1, fits // 50):  # each try tokenises the observation, so 2% is near enough
        middle = (fits + too_many) // 2
        fits, too_many = (middle, too_many) if size(within(middle)) <= room else (fits, middle)
    return within(fits)


def _extent(content: Content) -> tuple[int, int]:
    return len(image_parts(content)), len(text_of(content))


def _note(characters: int, images: int) -> str:
    lost = [f"{characters} more characters"] * bool(characters) + [f"{images} image{'s' * (images > 1)}"] * bool(images)
    return f"\n[cut: {' and '.join(lost)}]"
