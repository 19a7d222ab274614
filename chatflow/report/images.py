"""Finds the images that a sample refers to, and their thumbnails."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

IMAGES = "images"
"""The kind of a conversation's entry whose text is the digests of a message's images."""
MOST_IMAGES = 12  # that one prompt or message shows, and that one sample has thumbnails for
_DIGEST = re.compile(r"[0-9a-f]{32}")


def referenced_digest(part: Any) -> str | None:
    """The digest of the image that a part of a message's content refers to, if it is such a part."""
    image = part.get("image") if isinstance(part, dict) and part.get("type") == "image" else None
    digest = image.get("digest") if isinstance(image, dict) else None
    return digest if isinstance(digest, str) and _DIGEST.fullmatch(digest) else None


def digests_in(messages: Any) -> list[str]:
    contents = (each.get("content") for each in messages if isinstance(each, dict)) if type(messages) is list else ()
    found = (referenced_digest(part) for content in contents if isinstance(content, list) for part in content)
    return list(filter(None, found))[:MOST_IMAGES]


def by_content(value: Any) -> Any:
    """A prompt with only the digest of each image, whose path may differ between two runs on the same data."""
    if isinstance(value, dict):
        return referenced_digest(value) or {key: by_content(each) for key, each in value.items()}
    return list(map(by_content, value)) if isinstance(value, list) else value


def shown_digests(excerpt: Mapping[str, Any]) -> list[str]:
    """The images of a sample's excerpt that get a thumbnail."""

    def digests() -> Iterator[str]:
        yield from excerpt.get("images", ())
        for branch in (excerpt, *excerpt.get("branches", ())):
            yield from (each for kind, _, text in branch.get("turns", ()) if kind == IMAGES for each in text.split())

    return list(dict.fromkeys(digests()))[:MOST_IMAGES]


def thumbnails_for(excerpt: Mapping[str, Any], stored: Mapping[str, str]) -> dict[str, str]:
    return {digest: stored[digest] for digest in shown_digests(excerpt) if digest in stored} if stored else {}
