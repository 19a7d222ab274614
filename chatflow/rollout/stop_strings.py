"""Finds stop strings in a row while it is sampled, at a cost for each token that does not grow with the row."""

import re
from collections.abc import Sequence

from chatflow.tokenization.tokenizer import Tokenizer

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a printable byte as itself, and gives the others the characters from U+0100 on, in order.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(0x100 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte): byte for byte in range(256)}


class TokenBytes(dict[int, tuple[bytes, bytes]]):
    """The UTF-8 bytes that each token adds to a completion's `text` and to its `raw_text`, by id.

    A token is decoded when it is first looked up. It is bytes, since a token may hold only a part of a character.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._before = tokenizer.encode_bare("a")  # at the start of a text, SentencePiece drops a token's space

    def __missing__(self, token: int) -> tuple[bytes, bytes]:
        text, raw = (self._tokenizer.decode([token], special, self._before) for special in (False, True))
        spelled = raw.encode()
        if "\N{REPLACEMENT CHARACTER}" in raw:
            piece = self._tokenizer.hf.convert_ids_to_tokens(token)
            if fallback := _BYTE_FALLBACK.fullmatch(piece):
                spelled = bytes.fromhex(fallback[1])
            elif all(character in _BYTE_OF for character in piece):
                spelled = bytes(_BYTE_OF[character] for character in piece)
        self[token] = spelled if text else b"", spelled
        return self[token]

    def has_special_token(self, text: str) -> bool:
        ids = self._tokenizer.encode_bare(text)
        return self._tokenizer.decode(ids) != self._tokenizer.decode(ids, special=True)


class StopStrings:
    """The stop strings of one call of `generate`.

    One that holds a special token is sought in `raw_text`, and any other in `text`. So "end" does not match inside
    `<|end|>`, where the user would not find it.
    """

    def __init__(self, strings: Sequence[str], token_bytes: TokenBytes) -> None:
        self.strings, self.token_bytes = tuple(strings), token_bytes
        self.in_text: list[bytes] = []
        self.in_raw_text: list[bytes] = []
        for string in strings:
            (self.in_raw_text if token_bytes.has_special_token(string) else self.in_text).append(string.encode())
        self.longest = max(len(string.encode()) for string in strings)
        """In bytes."""


class StopMatcher:
    """The search for stop strings in one turn of one row. It keeps only the end of the turn, and can be copied."""

    def __init__(self, stop: StopStrings) -> None:
        self._stop = stop
        self._text = self._raw_text = b""

    def add(self, token: int) -> bool:
        """Takes the turn's next token, and returns whether that completes a stop string."""
        stop = self._stop
        text, raw_text = stop.token_bytes[token]
        self._text = self._text[-stop.longest :] + text
        self._raw_text = self._raw_text[-stop.longest :] + raw_text
        return any(each in self._text for each in stop.in_text) or any(
            each in self._raw_text for each in stop.in_raw_text
        )
