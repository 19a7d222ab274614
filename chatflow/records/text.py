"""Keeps text that came from users and models from acting as anything but text."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def as_text(text: str) -> str:
    """Escapes control characters, so that a prompt or a completion cannot drive the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
