"""Finds the secrets in one value: all of it, or the credentials in its URLs, headers and assignments."""

import re

from chatflow.config.addresses import SCHEME, hide_credentials
from chatflow.config.secret_rules import (
    ISSUED,
    MASK,
    Hide,
    Suspicion,
    is_random,
    is_special_token,
    is_suspect,
    is_wordlike,
    suspicion_of,
)

REFERENCE = re.compile(r"(?<!\$)\$\{env:([A-Za-z_][A-Za-z0-9_]*)\}")

# While a text is searched, each reference and each mask in it is one character of Unicode's private planes. So
# its punctuation is not taken for a URL's.
_FIRST_MARK, _MOST_MARKS = 0xF0000, 0xFFFE
_MARK = "[\U000f0000-\U000ffffd]"
_URL = re.compile(rf"{SCHEME}[^\s\"'<>]+")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]{1,200})(?P<sign>=["']?|["']?: ?["']?| )""")
_VALUE = re.compile(r"""[^\s"',;&{\[][^\s"',;&]{0,4096}""")
_AFTER_A_SCHEME = re.compile(rf"(?<=\bBearer )(?:[\w.~+/=-]|{_MARK}){{8,}}|(?<=\bBasic )[A-Za-z0-9+/]{{7,}}=+")
_PRIVATE_KEY = re.compile(r"(?s)-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----.*")
# As a proxy's address is often written: `me:password@host:3128`, or `host.example/score?key=...`.
_URL_WITHOUT_SCHEME = re.compile(
    r"[\w.-]+:[^\s@]+@(?!sha\d+:)[\w-]+(?:(?:\.[\w-]+)*:\d+|(?:\.[\w-]+)+)(?:/\S*)?"
    r"|[\w-]+(?:(?:\.[\w-]+)*:\d+|(?:\.[\w-]+)+)/[\w./-]*\?[\w-]+=\S*"
)


def hide_secrets(text: str, hide: Hide, suspicion: Suspicion = Suspicion.NONE, name: str = "") -> str:
    """`text` with `hide` applied to each secret in it. References and masks stay as they are.

    `name` is the setting's, and `suspicion` what follows from its name and its place.
    """
    marks: list[str] = []

    def to_mark(kept: str) -> str:
        marks.append(kept)
        return chr(_FIRST_MARK + (len(marks) - 1) % _MOST_MARKS)

    def hide_literal(secret: str) -> str:
        """Beside a reference, `Bearer ` or a user's name is no secret, but a password is."""
        pieces = re.split(f"({_MARK})", secret)
        if len(pieces) == 1:
            return to_mark(hide(secret))
        for index in range(0, len(pieces), 2):
            is_password = index and index == len(pieces) - 1 and re.match(":.", pieces[index])
            if is_password or not all(map(is_wordlike, re.split("[/@=;]", pieces[index]))):
                pieces[index] = to_mark(hide(pieces[index]))
        return "".join(pieces)

    marked = re.sub(f"{REFERENCE.pattern}|{MASK}|{_MARK}", lambda found: to_mark(found[0]), text)
    if suspicion is Suspicion.CERTAIN and marked and not is_special_token(marked):
        marked = hide_literal(marked)
    elif re.fullmatch(rf"(?:{SCHEME}|{_MARK}[/?:])\S*|{SCHEME}[^\s/:]*:[^/\n@]*@\S*", marked):
        marked = hide_credentials(marked, hide_literal)
    elif is_suspect(marked, suspicion) or is_random(marked, name):
        marked = hide_literal(marked)
    elif _URL_WITHOUT_SCHEME.fullmatch(marked):
        marked = hide_credentials(marked, hide_literal)
    else:
        marked = _URL.sub(lambda url: _in_prose(url[0], hide_literal), marked)
        for pattern in (_PRIVATE_KEY, _AFTER_A_SCHEME, ISSUED):
            marked = pattern.sub(lambda found: hide_literal(found[0]), marked)
        marked = _hide_assigned(marked, hide_literal)
    return re.sub(_MARK, lambda mark: marks[ord(mark[0]) - _FIRST_MARK], marked) if len(marks) < _MOST_MARKS else MASK


def _in_prose(url: str, hide: Hide) -> str:
    address = url.rstrip(".,;:)]}")
    return hide_credentials(address, hide) + url[len(address) :]


def _hide_assigned(text: str, hide: Hide) -> str:
    """Covers `PASSWORD=x`, `--api-key x` and `"token": "x"`. In prose, such as `the secret: a word`, words stay."""
    pieces, end = [], 0
    for found in _ASSIGNMENT.finditer(text):
        name, sign = found.group("name", "sign")
        if found.start() < end or (sign == " " and not name.startswith("--")):
            continue
        value = suspicion_of(name) is Suspicion.CERTAIN and _VALUE.match(text, found.end())
        if value and not (sign.startswith(":") and is_wordlike(value[0].rstrip("?!)"))):
            pieces += [text[end : found.end()], hide(value[0])]
            end = value.end()
    return "".join([*pieces, text[end:]])
