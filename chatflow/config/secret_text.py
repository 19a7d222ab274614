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
_FIRST_STAND_IN, _MOST_STAND_INS = 0xF0000, 0xFFFE
_STAND_IN = "[\U000f0000-\U000ffffd]"
_URL = re.compile(rf"{SCHEME}[^\s\"'<>]+")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]{1,200})(?P<sign>=["']?|["']?: ?["']?| )""")
_VALUE = re.compile(r"""[^\s"',;&{\[][^\s"',;&]{0,4096}""")
_AFTER_A_SCHEME = re.compile(rf"(?<=\bBearer )(?:[\w.~+/=-]|{_STAND_IN}){{8,}}|(?<=\bBasic )[A-Za-z0-9+/]{{7,}}=+")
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
    originals: list[str] = []

    def stand_in(kept: str) -> str:
        originals.append(kept)
        return chr(_FIRST_STAND_IN + (len(originals) - 1) % _MOST_STAND_INS)

    def hide_literal(secret: str) -> str:
        """Beside a reference, `Bearer ` or a user's name is no secret, but a password is."""
        pieces = re.split(f"({_STAND_IN})", secret)
        if len(pieces) == 1:
            return stand_in(hide(secret))
        for index in range(0, len(pieces), 2):
            is_password = index and index == len(pieces) - 1 and re.match(":.", pieces[index])
            if is_password or not all(map(is_wordlike, re.split("[/@=;]", pieces[index]))):
                pieces[index] = stand_in(hide(pieces[index]))
        return "".join(pieces)

    searched = re.sub(f"{REFERENCE.pattern}|{MASK}|{_STAND_IN}", lambda found: stand_in(found[0]), text)
    if suspicion is Suspicion.CERTAIN and searched and not is_special_token(searched):
        searched = hide_literal(searched)
    elif re.fullmatch(rf"(?:{SCHEME}|{_STAND_IN}[/?:])\S*|{SCHEME}[^\s/:]*:[^/\n@]*@\S*", searched):
        searched = hide_credentials(searched, hide_literal)
    elif is_suspect(searched, suspicion) or is_random(searched, name):
        searched = hide_literal(searched)
    elif _URL_WITHOUT_SCHEME.fullmatch(searched):
        searched = hide_credentials(searched, hide_literal)
    else:
        searched = _URL.sub(lambda url: _in_prose(url[0], hide_literal), searched)
        for pattern in (_PRIVATE_KEY, _AFTER_A_SCHEME, ISSUED):
            searched = pattern.sub(lambda found: hide_literal(found[0]), searched)
        searched = _hide_assigned(searched, hide_literal)
    if len(originals) >= _MOST_STAND_INS:
        return MASK
    return re.sub(_STAND_IN, lambda found: originals[ord(found[0]) - _FIRST_STAND_IN], searched)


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
