"""Decodes a text file as people save it: UTF-8, UTF-16 or Windows-1252, with any line ends.

The encoding follows from fixed rules, because a wrong guess would silently change the prompts and the dataset's
fingerprint. No library call gives the same text. Even when limited to these encodings, charset-normalizer takes a line
with one accent for UTF-16, and chardet, ftfy and UnicodeDammit miss short UTF-16 that has no byte order mark. All four
need the whole file in memory, and read UTF-8 with one damaged byte as Windows-1252, where these rules name the line.
"""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

from chatflow.records.errors import Refused

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# The "surrogateescape" error handler turns each byte that it cannot decode into one of U+DC80 to U+DCFF.
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has its accents between ASCII letters, so a long run of other bytes means another script.
_OTHER_SCRIPT = re.compile("[\udcc0-\udcff]{4}|[\udc80-\udcff]{6}")


def decoded_lines(file: IO[bytes], name: str, limit: int, encoding: str | None = None) -> Iterator[str]:
    """The lines of `file`, ending in "\\n". A line over `limit` characters comes in pieces of that size.

    Without an `encoding` or a sign of one at its start, the file must be all UTF-8 or all Windows-1252.
    """
    known = encoding or _evident_encoding(file.read(512))
    file.seek(0)
    try:
        text = io.TextIOWrapper(file, known or "utf-8", errors="surrogateescape")
    except LookupError:
        raise Refused(f'{name}: "{known}" is no encoding; write one such as cp1251 or shift_jis') from None
    number, found = 1, None
    try:
        while line := text.readline(limit):
            if not line.isascii():
                kind = "Windows-1252" if _UNDECODED.search(line) else "UTF-8"
                if kind != "UTF-8" and known:
                    raise Refused(f"{name}:{number}: this line is not valid {known}; save the file as UTF-8")
                if found and kind != found:
                    raise Refused(
                        f"{name}:{number}: the file mixes encodings, since earlier lines are {found} and "
                        "this one is not; save it as UTF-8"
                    )
                found = kind
                if kind != "UTF-8":
                    line = _as_windows_1252(line, f"{name}:{number}")
                elif len(line) < limit or number == 1:
                    line = line.removeprefix("\ufeff")  # on later lines too, after files were joined
            if "\0" in line:
                raise Refused(f"{name}:{number}: a NUL byte, so this is not text; save the file as UTF-8")
            yield line
            number += line.endswith("\n")
    except UnicodeError:
        raise Refused(f"{name}:{number}: not valid {known} from about here; save the file as UTF-8") from None


def _evident_encoding(head: bytes) -> str | None:
    """The encoding that a byte order mark shows, or UTF-16 if every second byte tends to be zero."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _as_windows_1252(line: str, place: str) -> str:
    """Decodes again a line that is not valid UTF-8, unless it is partly UTF-8 or in another script."""
    raw = line.encode("utf-8", "surrogateescape")
    if not _DECODED.search(line) and not _OTHER_SCRIPT.search(line):
        try:
            return raw.decode("cp1252")
        except UnicodeDecodeError:
            pass
    raise Refused(
        f"{place}: this line is neither UTF-8 nor Windows-1252; save the file as UTF-8 "
        "(for data, you can name its encoding as data.encoding)"
    )
