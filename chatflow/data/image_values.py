"""Reads the ways in which data gives an image: a path, a file's bytes, a `data:` URL, or an object that holds one."""

import binascii
import mimetypes
import os
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote, unquote_to_bytes

from chatflow.data.values import is_blank, shown

IMAGE_PARTS = frozenset(("image", "image_url", "input_image"))
"""The types of the parts of a message's content that are images."""
_HOLDERS = ("bytes", "image", "image_url", "path", "url", "base64", "source", "data", "file_id")
_FILE_NAME = re.compile(r"\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|p[bgp]m|hei[cf]|mpo|svg)\s*$", re.I)
_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.I)
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR)[\w+/\s]{40}")  # of a JPEG, PNG, GIF or WebP file
_CONTAINER_IMAGE = re.compile(r"[a-z0-9][\w./-]*(?::\d+/[\w./-]+)?(?:@sha256)?:\w[\w.-]*")


class Unusable(NamedTuple):
    """A value that stands for an image but gives none. `why` can follow the image's name and a colon."""

    why: str


GivenImage = bytes | str | Unusable
"""An image's file, its absolute path, or why there is neither."""


def is_pil_image(value: Any) -> bool:
    """It does not import Pillow, which a run on text need not load."""
    return any((kind.__module__, kind.__name__) == ("PIL.Image", "Image") for kind in type(value).__mro__)


def is_image_part(value: Any) -> bool:
    """Whether this is a part of a message's content whose `type` names an image, in chatflow's form or an API's."""
    return isinstance(value, Mapping) and isinstance(kind := value.get("type"), str) and kind in IMAGE_PARTS


def held_image(value: Any) -> Any:
    """The innermost value of a part, or of an object such as `{"bytes": ..., "path": ...}`. None if it has none."""
    if not isinstance(value, Mapping):
        return None if is_blank(value) else value
    return next((held for key in _HOLDERS if (held := held_image(value.get(key))) is not None), None)


def is_embedded(value: Any) -> bool:
    """Whether a value holds the image's file itself."""
    if isinstance(value, str):
        return value[:5].lower() == "data:" or bool(_BARE_BASE64.match(value))
    return isinstance(value, bytes)


def looks_like_image(value: Any, folder: str) -> bool:
    """Tells an image from other data in a column of that name, such as a label."""
    value = held_image(value)
    if is_embedded(value):
        return True
    return isinstance(value, str) and bool(
        _FILE_NAME.search(value) or _URL.match(value) or os.path.isfile(_path(value, folder))
    )


def is_container(value: Any) -> bool:
    """Rows for coding agents name a container's image in such a column, as in `python:3.12`."""
    if not isinstance(value, str) or len(value) > 1000 or is_embedded(value):
        return False
    return bool(_CONTAINER_IMAGE.fullmatch(value)) and not mimetypes.guess_type(f"x/{value}")[0]


def given_image(value: Any, folder: str) -> GivenImage:
    """A relative path starts at `folder`."""
    held = held_image(value)
    if isinstance(held, bytes):
        return held
    if not isinstance(held, str):
        return Unusable(f"it is {shown(value)}; give its path, its bytes or a data: URL")
    if is_embedded(held):
        return embedded_file(held)
    if held.startswith("file://"):
        path = held.removeprefix("file://")
        return _path(path if os.path.exists(_path(path, folder)) else unquote(path), folder)
    if scheme := _URL.match(held):  # the rest may hold a signature, and stays out of the message
        return Unusable(
            f"it is a URL ({scheme[0]}...), and chatflow fetches none; download it and give its path, or a data: URL"
        )
    return _path(held, folder)


def _path(written: str, folder: str) -> str:
    """The path as it is written, unless only another spelling of it exists."""
    path = os.path.abspath(os.path.join(folder, os.path.expanduser(written)))
    tidied = written.strip().replace("\\", "/")  # as typed into a table, or listed on Windows
    if (tidied == written and written.isascii()) or os.path.exists(path):
        return path
    # macOS stores an accent apart from its letter. Names are in UTF-8 whatever the locale says.
    spellings = (tidied, unicodedata.normalize("NFC", tidied), unicodedata.normalize("NFD", tidied))
    names = (os.fsdecode(each.encode(errors="replace")) for each in spellings)
    return next(filter(os.path.exists, (os.path.abspath(os.path.join(folder, name)) for name in names)), path)


def embedded_file(text: str) -> bytes | Unusable:
    """The file in a `data:` URL, or in bare base64."""
    head, _, body = text.partition(",") if text[:5].lower() == "data:" else (";base64", "", text)
    data = unquote_to_bytes(body)
    try:
        # The two signs cover base64 that lacks its padding, and are ignored otherwise.
        is_base64 = head.strip().lower().endswith(";base64")
        return binascii.a2b_base64(data.replace(b"-", b"+").replace(b"_", b"/") + b"==") if is_base64 else data
    except binascii.Error:
        return Unusable("its base64 is damaged or cut short; replace it")
